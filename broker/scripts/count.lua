#!lua flags=allow-oom
-- Adds to a model's statistics, and notes when each version last had a success.
-- include: shared

local statistics = KEYS[1]
for i = 1, #ARGV, 2 do
  local field, increment = ARGV[i], ARGV[i + 1]
  redis.call('HINCRBY', statistics, field, increment)
  local version = string.match(field, '^(v%d+):successes$')
  if version then
    redis.call('HSET', statistics, version .. ':last_ms', whole(now_ms()))
  end
end
