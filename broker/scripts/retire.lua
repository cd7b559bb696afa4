#!lua flags=allow-oom
-- Removes a queue that nobody will read again, unless something has just been added to it.
--
-- KEYS  the queue
-- include: shared

if redis.call('XLEN', KEYS[1]) == 0 then
  redis.call('DEL', KEYS[1])
  redis.call('SREM', QUEUES, KEYS[1])
end
