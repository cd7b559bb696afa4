#!lua flags=allow-oom
-- Takes models out of the registry.

local models, changes, unregistered = KEYS[1], KEYS[2], KEYS[3]
local unnoticed_ms, names = ARGV[1], {unpack(ARGV, 2)}
for i = 4, #KEYS do  -- For each model, the key that says that it has just been unloaded.
  redis.call('SET', KEYS[i], 1, 'PX', unnoticed_ms)
end
if redis.call('HDEL', models, unpack(names)) > 0 then
  redis.call('SADD', unregistered, unpack(names))
  redis.call('XADD', changes, 'MAXLEN', 1, '*', 'changed', 1)
end
