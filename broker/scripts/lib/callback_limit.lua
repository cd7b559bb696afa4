-- Bounds what undelivered callbacks take of Redis, whether or not any role delivers them.
-- include: callbacks callback_turns

local MOST_CALLBACKS, MOST_DROPPED = 1000000, 128
-- Most callbacks take under 1 kB, and one with the longest URL and error takes about 4.
local MAXMEMORY_BYTES_PER_CALLBACK = 8192
-- Only a callback's record says which indexes have it, so it is dropped before the record expires.
local DROPPED_EARLY_MS = 60000

local function drop_callback(status, id, now)
  local host, endpoint = unpack(redis.call('HMGET', callback_key(id), 'host', 'endpoint'))
  redis.call('ZREM', CALLBACKS .. ':' .. status, id)
  if host then
    redis.call('DEL', callback_key(id))
    redis.call('ZREM', CALLBACKS .. ':to:' .. endpoint, id)
    rescore_endpoint(host, endpoint, now)
    rescore_host(host, now)
  end
  if status == 'waiting' then
    redis.call('HINCRBY', TAG .. ':statistics', 'all:callbacks_given_up', 1)
  end
end

-- Drops some callbacks that are too old, or too many: first those that were given up, and then the
-- oldest. `read_maxmemory` gives 0 or nil if there is none. Returns whether more may have to go.
local function drop_excess_callbacks(read_maxmemory)
  local failed, waiting = CALLBACKS .. ':failed', CALLBACKS .. ':waiting'
  if redis.call('EXISTS', failed, waiting) == 0 then
    return false
  end
  local maxmemory, most = read_maxmemory() or 0, MOST_CALLBACKS
  if maxmemory > 0 then
    most = math.min(most, math.floor(maxmemory / MAXMEMORY_BYTES_PER_CALLBACK))
  end
  local now, left = now_ms(), MOST_DROPPED
  local excess = redis.call('ZCARD', failed) + redis.call('ZCARD', waiting) - most
  local youngest_expired = 'msg_' .. whole(now - CALLBACK_KEPT_MS + DROPPED_EARLY_MS)
  for _, status in ipairs({'failed', 'waiting'}) do
    local stop = excess > 0 and '+' or '(' .. youngest_expired
    local count = excess > 0 and math.min(left, excess) or left
    local ids = redis.call('ZRANGE', CALLBACKS .. ':' .. status, '-', stop, 'BYLEX', 'LIMIT', 0, count)
    for _, id in ipairs(ids) do
      drop_callback(status, id, now)
    end
    excess, left = excess - #ids, left - #ids
  end
  return left == 0
end
