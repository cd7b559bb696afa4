#!lua flags=allow-oom
-- Counts one more start of a step that was held by an instance that died.
--
-- Returns how many such starts the step has had, including this one.
-- include: shared

local counter = KEYS[1]

local count = redis.call('INCR', counter)
redis.call('EXPIRE', counter, 3600)
redis.call('HINCRBY', TAG .. ':statistics', 'all:retries', 1)
return count
