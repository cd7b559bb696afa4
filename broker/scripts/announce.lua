#!lua flags=allow-oom
-- Sets a small key that lapses, even in a Redis that is full.

local key, value, ttl_s = KEYS[1], ARGV[1], ARGV[2]
redis.call('SET', key, value, 'EX', ttl_s)
