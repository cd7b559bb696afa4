#!lua flags=allow-oom
-- An instance gives up a sequence that has been idle for too long.
--
-- Returns 0 if one of its requests is on the way, and the instance must keep the sequence.
-- include: shared

local own_queue, sequence = KEYS[1], TAG .. ':sequence:' .. ARGV[1]

local owner, busy = unpack(redis.call('HMGET', sequence, 'owner', 'busy'))
if owner == own_queue and busy then
  return 0
elseif owner == own_queue then
  redis.call('DEL', sequence)
end
return 1
