#!lua flags=allow-oom
-- Takes models out of the registry.

local models, changes, unregistered, names = KEYS[1], KEYS[2], KEYS[3], ARGV
if redis.call('HDEL', models, unpack(names)) > 0 then
  redis.call('SADD', unregistered, unpack(names))
  redis.call('XADD', changes, 'MAXLEN', 1, '*', 'changed', 1)
end
