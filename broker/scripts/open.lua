#!lua flags=allow-oom
-- Makes sure that queues exist and have their group, which starts at the oldest entry.
--
-- KEYS  queues, then each queue
-- include: shared.lua

for i = 2, #KEYS do
  local reply = redis.pcall('XGROUP', 'CREATE', KEYS[i], GROUP, '0', 'MKSTREAM')
  if reply.err and not string.find(reply.err, 'BUSYGROUP') then
    return reply
  end
  redis.call('SADD', KEYS[1], KEYS[i])
end
