#!lua flags=allow-oom
-- Publishes what one instance waits for. A deadlock must be found in a Redis that is full, too.
--
-- Returns the waits of all instances, as HGETALL does.

local waits, instance, wait, ttl_s = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
redis.call('HSET', waits, instance, wait)
redis.call('EXPIRE', waits, ttl_s)
return redis.call('HGETALL', waits)
