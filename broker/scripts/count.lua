#!lua flags=allow-oom
-- Adds to a model's statistics.
--
-- KEYS  statistics
-- ARGV  field, increment, field, increment, ...

for i = 1, #ARGV, 2 do
  redis.call('HINCRBY', KEYS[1], ARGV[i], ARGV[i + 1])
end
