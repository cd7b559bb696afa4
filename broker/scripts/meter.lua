#!lua flags=allow-oom
-- Takes an instance's report of the metrics that its model defines.
--
-- KEYS  the model's metrics, the instance's own
-- ARGV  the report's number, the instance's gauges, how many seconds to keep those, the number of
--       families, a field and a description for each, then pairs of a field and an increment

local is_repeat = redis.call('HGET', KEYS[2], 'report') == ARGV[1]
redis.call('HSET', KEYS[2], 'report', ARGV[1], 'gauges', ARGV[2])
redis.call('EXPIRE', KEYS[2], ARGV[3])
local increments = 5 + 2 * ARGV[4]
for i = 5, increments - 1, 2 do
  redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
end
if not is_repeat then
  for i = increments, #ARGV, 2 do
    redis.pcall('HINCRBYFLOAT', KEYS[1], ARGV[i], ARGV[i + 1]) -- One overflow spoils no other.
  end
end
