#!lua
-- Stores responses in a model's cache, and drops those least recently used to keep it in bounds.
-- include: shared

local max_bytes, ttl_s = tonumber(ARGV[1]), ARGV[2]  -- Pairs of a digest and a response follow.

-- OVERHEAD is the bytes that each response counts for beyond its own size.
local CACHE, USES, OVERHEAD = TAG .. ':cache', TAG .. ':cache:uses', 200
local bytes, now = tonumber(redis.call('HGET', CACHE, 'bytes')) or 0, whole(now_ms())
for i = 3, #ARGV, 2 do
  local digest, response = ARGV[i], ARGV[i + 1]
  if redis.call('HSETNX', CACHE, digest, response) == 1 then
    bytes = bytes + #response + OVERHEAD
    redis.call('ZADD', USES, now, digest)
  end
end
while bytes > max_bytes and redis.call('EXISTS', USES) == 1 do
  local oldest = redis.call('ZPOPMIN', USES)[1]
  bytes = bytes - redis.call('HSTRLEN', CACHE, oldest) - OVERHEAD
  redis.call('HDEL', CACHE, oldest)
end
redis.call('HSET', CACHE, 'bytes', bytes)
redis.call('EXPIRE', CACHE, ttl_s)
redis.call('EXPIRE', USES, ttl_s)
