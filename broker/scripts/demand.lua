#!lua flags=allow-oom
-- A coordinator says how many steps it has waiting for a model, and learns what else waits.
--
-- Returns, for each level, how much waits elsewhere.
-- include: shared waiting

local coordinator = ARGV[1]  -- Pairs of a level (or 'rows', or 'set_aside') and a count follow.

local TTL_MS = 3000
local demand, elsewhere, any = {expires = now_ms() + TTL_MS}, {}, false
for i = 2, #ARGV, 2 do
  local level, count = ARGV[i], ARGV[i + 1]
  demand[level], any = tonumber(count), any or count ~= '0'
  elsewhere[#elsewhere + 1] = count_waiting(level, coordinator)
end
if any then
  redis.call('HSET', TAG .. ':demand', coordinator, cmsgpack.pack(demand))
  redis.call('PEXPIRE', TAG .. ':demand', TTL_MS)
else
  redis.call('HDEL', TAG .. ':demand', coordinator)
end
return elsewhere
