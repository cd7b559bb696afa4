#!lua
-- Stores responses in a model's cache, and drops those least recently used to keep it in bounds.
--
-- ARGV  max bytes, TTL in s, then pairs of a digest and a response
-- include: shared

local CACHE, USES, OVERHEAD = TAG .. ':cache', TAG .. ':cache:uses', 200
local bytes, now = tonumber(redis.call('HGET', CACHE, 'bytes')) or 0, whole(now_ms())
for i = 3, #ARGV, 2 do
  if redis.call('HSETNX', CACHE, ARGV[i], ARGV[i + 1]) == 1 then
    bytes = bytes + #ARGV[i + 1] + OVERHEAD
    redis.call('ZADD', USES, now, ARGV[i])
  end
end
while bytes > tonumber(ARGV[1]) and redis.call('EXISTS', USES) == 1 do
  local oldest = redis.call('ZPOPMIN', USES)[1]
  bytes = bytes - redis.call('HSTRLEN', CACHE, oldest) - OVERHEAD
  redis.call('HDEL', CACHE, oldest)
end
redis.call('HSET', CACHE, 'bytes', bytes)
redis.call('EXPIRE', CACHE, ARGV[2])
redis.call('EXPIRE', USES, ARGV[2])
