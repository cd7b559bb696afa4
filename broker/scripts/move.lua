#!lua flags=allow-oom
-- Moves pending entries to another queue. They get new ids, so whoever held them can no longer
-- commit them, and consumers that are blocked on the other queue wake.
--
-- KEYS  source, target, queues
-- ARGV  '', then the entries to move
--   or  a consumer: some of its entries move, marked as retried. It is deleted once it has none,
--       here, because deleting a consumer discards whatever it has been given in the meantime.
-- Returns how many entries were looked at.
-- include: shared.lua

local source, target, queues, consumer = KEYS[1], KEYS[2], KEYS[3], ARGV[1]
local entries = {unpack(ARGV, 2)}
if consumer ~= '' then
  for i, pending in ipairs(redis.pcall('XPENDING', source, GROUP, '-', '+', 128, consumer)) do
    entries[i] = pending[1]
  end
  if #entries == 0 then
    redis.pcall('XGROUP', 'DELCONSUMER', source, GROUP, consumer)
  end
end

for _, entry in ipairs(entries) do
  local found = redis.call('XRANGE', source, entry, entry)[1]
  if redis.call('XACK', source, GROUP, entry) == 1 and found then
    local old, fields = {}, {}
    for i = 1, #found[2], 2 do
      old[found[2][i]] = found[2][i + 1]
    end
    old.origin = old.origin or entry
    old.retried = consumer ~= '' and '1' or old.retried
    for _, name in ipairs({'request', 'admitted', 'origin', 'retried'}) do
      if old[name] then
        fields[#fields + 1], fields[#fields + 2] = name, old[name]
      end
    end
    redis.call('XADD', target, '*', unpack(fields))
    redis.call('XDEL', source, entry)
    redis.call('SADD', queues, target)
  end
end
return #entries
