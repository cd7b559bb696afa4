#!lua flags=allow-oom
-- Makes sure that queues exist and have their group, which starts at the oldest entry.
--
-- KEYS  the queues
-- include: shared

for i = 1, #KEYS do
  local reply = redis.pcall('XGROUP', 'CREATE', KEYS[i], GROUP, '0', 'MKSTREAM')
  if reply.err and not string.find(reply.err, 'BUSYGROUP') then
    return reply
  end
  redis.call('SADD', QUEUES, KEYS[i])
end
