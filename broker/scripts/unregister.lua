#!lua flags=allow-oom
-- Takes models out of the registry.
--
-- KEYS  models, changes, unregistered
-- ARGV  the names

if redis.call('HDEL', KEYS[1], unpack(ARGV)) > 0 then
  redis.call('SADD', KEYS[3], unpack(ARGV))
  redis.call('XADD', KEYS[2], 'MAXLEN', 1, '*', 'changed', 1)
end
