-- KEYS[1] is always a key with the hash tag of all that the script touches. The others are made
-- from that tag, because some are known only once the script has read Redis.
local TAG = string.match(KEYS[1], '^{.-}')
local GROUP = 'consumers'
local LOAD, QUEUES, DEADLINES = TAG .. ':load', TAG .. ':queues', TAG .. ':deadlines'

-- Each queue has a twin for the requests that refer to a payload store, and those never leave the
-- twins. Release 0.1.0 reads no twin. Nor does it recover any, since they have a list of their own.
local STORED, STORED_QUEUES = TAG .. ':queue:stored', TAG .. ':queues:stored'

local function is_stored(queue)
  return string.sub(queue, 1, #STORED) == STORED
end

-- `queue`, or its twin if `source` is a twin: where a request that moves from `source` must go.
local function on_side_of(source, queue)
  if is_stored(source) and not is_stored(queue) then
    return STORED .. string.sub(queue, #TAG + #':queue' + 1)
  end
  return queue
end

-- The set that lists this queue.
local function list_of(queue)
  return is_stored(queue) and STORED_QUEUES or QUEUES
end

local function now_us()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

local function now_ms()
  return math.floor(now_us() / 1000)
end

-- Lua would write a large number with an exponent.
local function whole(number)
  return string.format('%d', number)
end

local function as_map(flat)
  local map = {}
  for i = 1, #flat, 2 do
    map[flat[i]] = flat[i + 1]
  end
  return map
end

-- A delivery belongs to its consumer for as long as its entry is pending. An entry is never
-- delivered twice: taking work back gives it a new entry, so the id is the delivery's epoch.
local function is_pending(queue, entry)
  return redis.pcall('XPENDING', queue, GROUP, entry, entry, 1)[1] ~= nil
end

-- Appends the `fields` that a move keeps. Further arguments are fields for this entry only.
local function append_entry(queue, fields, ...)
  local flat = {...}
  for _, name in ipairs({
    'request', 'admitted', 'origin', 'retried', 'sequence', 'starts', 'lost', 'postponed', 'last',
  }) do
    if fields[name] then
      flat[#flat + 1], flat[#flat + 2] = name, fields[name]
    end
  end
  return redis.call('XADD', queue, '*', unpack(flat))
end

local function add_load(requests, bytes)
  if requests == 0 and bytes == 0 then
    return
  elseif redis.call('HINCRBY', LOAD, 'requests', requests) > 0 then
    redis.call('HINCRBY', LOAD, 'bytes', whole(bytes))
  else
    redis.call('DEL', LOAD)
  end
end

-- Stops counting a request against a policy's or a tenant's limit. Returns whether it was counted.
local function stop_waiting(key)
  local place = redis.call('HGET', LOAD, 'request:' .. key)
  if place then
    local level, rows, tenant = string.match(place, '(%d+) (%d+) ?(.*)')
    if tenant ~= '' then
      redis.call('ZREM', TAG .. ':waiting:' .. tenant, key)
    end
    redis.call('HDEL', LOAD, 'request:' .. key)
    redis.call('HINCRBY', LOAD, 'waiting:' .. level, -1)
    redis.call('HINCRBY', LOAD, 'waiting:rows', whole(-rows))
  end
  return place ~= false
end

local function notify(kind, text)
  redis.call('XADD', TAG .. ':notices', 'MAXLEN', '~', 4096, '*', kind, text)
  redis.call('EXPIRE', TAG .. ':notices', 600)
end

-- Deletes a request's entry if nobody has taken it, or else tells whoever has.
local function withdraw(key, token, queue, entry, size, counter)
  stop_waiting(key)
  if queue ~= '' and not is_pending(queue, entry) and redis.call('XDEL', queue, entry) == 1 then
    add_load(-1, -size)
    if counter then
      redis.call('HINCRBY', TAG .. ':statistics', counter, 1)
    end
  else
    notify('cancel', token)
    local postponed = redis.call('HGET', TAG .. ':postponed:entries', token)
    if postponed then  -- Its wait ends, so that a consumer clears it away. See postponed.lua.
      redis.call('ZADD', TAG .. ':postponed', 'XX', 0, postponed)
    end
  end
end
