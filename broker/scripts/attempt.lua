#!lua flags=allow-oom
-- Counts one more start of a step that was held by an instance that died.
--
-- KEYS  the step's counter
-- Returns the count.
-- include: shared

local count = redis.call('INCR', KEYS[1])
redis.call('EXPIRE', KEYS[1], 3600)
redis.call('HINCRBY', TAG .. ':statistics', 'all:retries', 1)
return count
