#!lua flags=allow-oom
-- An instance gives up a sequence that has been idle for too long.
--
-- KEYS  the instance's own queue
-- ARGV  sequence
-- Returns 0 if a request of it is on its way to the instance, which must then keep it.
-- include: shared

local sequence = TAG .. ':sequence:' .. ARGV[1]
local owner, busy = unpack(redis.call('HMGET', sequence, 'owner', 'busy'))
if owner == KEYS[1] and busy then
  return 0
elseif owner == KEYS[1] then
  redis.call('DEL', sequence)
end
return 1
