#!lua flags=allow-oom
-- Adds to a model's statistics, and notes when each version last had a success.
--
-- KEYS  statistics
-- ARGV  field, increment, field, increment, ...
-- include: shared

for i = 1, #ARGV, 2 do
  redis.call('HINCRBY', KEYS[1], ARGV[i], ARGV[i + 1])
  local version = string.match(ARGV[i], '^(v%d+):successes$')
  if version then
    redis.call('HSET', KEYS[1], version .. ':last_ms', whole(now_ms()))
  end
end
