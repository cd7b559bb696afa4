-- Only one request of a sequence is ever in a queue. The rest are parked behind it, in order.

-- A coordinator's step must not reach a sequence that has been started anew since its request was
-- taken from it. On a cluster that request is under another hash tag, where this script cannot
-- look. So the step says when the request was last known to be its coordinator's. It is in doubt
-- if that was before the latest start, or too long ago to tell.
local START_MEMORY_MS = 5000

local function note_start(name)
  redis.call('SET', TAG .. ':started:' .. name, whole(now_us()), 'PX', START_MEMORY_MS)
end

-- Returns the time to send the step again with, once its coordinator has made sure.
local function time_if_in_doubt(name, owned_us)
  local now, started = now_us(), tonumber(redis.call('GET', TAG .. ':started:' .. name)) or 0
  if owned_us < math.max(started, now - START_MEMORY_MS * 1000) then
    return whole(math.max(started, now))
  end
end

-- A sequence's owner is the own queue of the instance that holds it. This call has found these
-- among the model's queues.
local live_owners = {}

local function is_live(owner)
  live_owners[owner] = live_owners[owner] or redis.call('SISMEMBER', QUEUES, owner) == 1
  return live_owners[owner]
end

local function dispatch_sequence(fields, owner)
  local queue = owner
  if not (owner and is_live(owner)) then
    -- A start waits for an instance with a free slot. Anything else needs no slot.
    queue = fields.starts or TAG .. ':queue:retry'
    fields.lost = owner and '1' or fields.lost
    redis.call('SADD', QUEUES, queue)
  end
  return append_entry(queue, fields)
end

local function enter_sequence(fields)
  local sequence = TAG .. ':sequence:' .. fields.sequence
  local owner, busy = unpack(redis.call('HMGET', sequence, 'owner', 'busy'))
  if busy then
    return append_entry(sequence .. ':parked', fields)
  end
  redis.call('HSET', sequence, 'busy', '1')
  redis.call('PERSIST', sequence)
  return dispatch_sequence(fields, owner)
end

-- `owner` is a queue, or 'lost', or 'none', or 'same' to leave it as it is.
local function advance_sequence(name, owner, ttl_ms)
  local sequence = TAG .. ':sequence:' .. name
  if owner == 'none' then
    redis.call('HDEL', sequence, 'owner')
  elseif owner ~= 'same' then
    redis.call('HSET', sequence, 'owner', owner)
  end
  local parked = sequence .. ':parked'
  local first = redis.call('XRANGE', parked, '-', '+', 'COUNT', '1')[1]
  if not first then
    redis.call('HDEL', sequence, 'busy')
    redis.call('PEXPIRE', sequence, ttl_ms)
    return
  end
  local fields = as_map(first[2])
  fields.origin = fields.origin or first[1]
  dispatch_sequence(fields, redis.call('HGET', sequence, 'owner'))
  redis.call('XDEL', parked, first[1])
  if redis.call('XLEN', parked) == 0 then
    redis.call('DEL', parked)
  end
end
