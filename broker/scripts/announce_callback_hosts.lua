#!lua flags=allow-oom
-- Adds a role's hosts to those that callbacks may go to, and removes those that have lapsed. Only
-- an announcement removes any, so the list outlasts a fleet that has been scaled to zero.
--
-- KEYS  a hash of each pattern to the ms at which it lapses. The field '' is always set, so that
--       the hash exists even if there is no pattern.
-- ARGV  how many ms an announcement holds, and then the patterns.
-- include: shared

local now = now_ms()
redis.call('HSET', KEYS[1], '', whole(now))
for i = 2, #ARGV do
  redis.call('HSET', KEYS[1], ARGV[i], whole(now + ARGV[1]))
end
for pattern, lapses_ms in pairs(as_map(redis.call('HGETALL', KEYS[1]))) do
  if tonumber(lapses_ms) < now then
    redis.call('HDEL', KEYS[1], pattern)
  end
end
