#!lua flags=no-writes
-- Measures a model's unfinished work.
--
-- Returns how much waits, how much consumers hold, and the age in ms of the oldest entry.
-- include: shared

local now = now_ms()
local entries, held, oldest = 0, 0, now
local queues = redis.call('SMEMBERS', QUEUES)
for _, twin in ipairs(redis.call('SMEMBERS', STORED_QUEUES)) do
  queues[#queues + 1] = twin
end
for _, queue in ipairs(queues) do
  local first = redis.call('XRANGE', queue, '-', '+', 'COUNT', 1)[1]
  if first then
    local origin = as_map(first[2]).origin or first[1]
    oldest = math.min(oldest, tonumber(string.match(origin, '^%d+')) or now)
    entries = entries + redis.call('XLEN', queue)
    held = held + (redis.pcall('XPENDING', queue, GROUP)[1] or 0)
  end
end

-- `sharing` counts the members of shared entries beyond the first of each. Redis does not know
-- which of them are held, so they are divided in the same proportion as the entries.
local sharing = entries > 0 and tonumber(redis.call('HGET', LOAD, 'sharing')) or 0
if sharing > 0 then
  entries, held = entries + sharing, held + math.floor(sharing * held / entries)
end

-- With a queue policy, Redis also knows of the requests that are fetched but not started.
local MAX_PRIORITY_LEVELS = 64  -- As in repository/settings.py.
local counted = 0
if redis.call('HEXISTS', LOAD, 'waiting:rows') == 1 then
  for level = 0, MAX_PRIORITY_LEVELS do
    counted = counted + (tonumber(redis.call('HGET', LOAD, 'waiting:' .. level)) or 0)
  end
end
local waiting = math.max(entries - held, counted)
held = math.max(0, entries - waiting)

-- Add the steps that wait at coordinators, which demand.lua stores under their levels' numbers.
for _, packed in ipairs(redis.call('HVALS', TAG .. ':demand')) do
  local demand = cmsgpack.unpack(packed)
  for name, count in pairs(demand.expires >= now and demand or {}) do
    waiting = waiting + (tonumber(name) and count or 0)
    if name == 'set_aside' then  -- An ensemble's requests that a coordinator holds, not yet begun.
      waiting, held = waiting + math.min(count, held), math.max(0, held - count)
    end
  end
end
return {waiting, held, now - oldest}
