#!lua flags=allow-oom
-- Takes an instance's report of the metrics that its model defines.

local metrics, instance = KEYS[1], KEYS[2]
local number, gauges, gauge_ttl_s, families = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
-- A field and a description for each family follow, and then pairs of a field and an increment.
local first_family, first_increment = 5, 5 + 2 * families

local is_repeat = redis.call('HGET', instance, 'report') == number
redis.call('HSET', instance, 'report', number, 'gauges', gauges)
redis.call('EXPIRE', instance, gauge_ttl_s)
for i = first_family, first_increment - 1, 2 do
  redis.call('HSET', metrics, ARGV[i], ARGV[i + 1])
end
if not is_repeat then
  for i = first_increment, #ARGV, 2 do
    redis.pcall('HINCRBYFLOAT', metrics, ARGV[i], ARGV[i + 1]) -- One overflow spoils no other.
  end
end
