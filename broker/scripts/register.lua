#!lua flags=allow-oom
-- Publishes model configurations, all at once, so that nobody sees half of an ensemble.
--
-- KEYS  models, changes
-- ARGV  1 to replace existing records or 0 to fill gaps only, then name, record, name, record, ...

local changed = false
for i = 2, #ARGV, 2 do
  local stored = redis.call('HGET', KEYS[1], ARGV[i])
  if not stored or (ARGV[1] == '1' and stored ~= ARGV[i + 1]) then
    redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
    changed = true
  end
end
if changed then
  redis.call('XADD', KEYS[2], 'MAXLEN', 1, '*', 'changed', 1)
end
