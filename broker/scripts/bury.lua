#!lua flags=allow-oom
-- Keeps a copy of a request that can never be served, for a person to look at.
--
-- KEYS  dead letters
-- ARGV  request, error
-- include: shared

redis.call('XADD', KEYS[1], 'MAXLEN', 1000, '*', 'request', ARGV[1], 'error', ARGV[2])
redis.call('EXPIRE', KEYS[1], 7 * 24 * 3600)
redis.call('HINCRBY', TAG .. ':statistics', 'all:dead_letters', 1)
