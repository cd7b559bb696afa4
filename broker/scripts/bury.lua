#!lua flags=allow-oom
-- Keeps a copy of a request that can never be served, for a person to look at.
-- include: shared

local dead_letters, request, message = KEYS[1], ARGV[1], ARGV[2]

redis.call('XADD', dead_letters, 'MAXLEN', 1000, '*', 'request', request, 'error', message)
redis.call('EXPIRE', dead_letters, 7 * 24 * 3600)
redis.call('HINCRBY', TAG .. ':statistics', 'all:dead_letters', 1)
