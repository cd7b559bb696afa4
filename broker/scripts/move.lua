#!lua flags=allow-oom
-- Moves pending entries to another queue. They get new ids, so whoever held them can no longer
-- commit them, and consumers that are blocked on the other queue wake.
--
-- ARGV  '', then the entries to move
--   or  'again', then the entries to move and mark as retried
--   or  a consumer: some of its entries move, marked as retried. It is deleted once it has none,
--       here, because deleting a consumer discards whatever it has been given in the meantime.
--   or  'lane:<tenant>', then the entries to move into that tenant's lane
--   or  'unread': some of the entries that no consumer has read move, with no mark
-- Returns how many entries were looked at.
-- include: shared lanes

local source, target, consumer = KEYS[1], on_side_of(KEYS[1], KEYS[2]), ARGV[1]
local entries, tenant = {unpack(ARGV, 2)}, string.match(consumer, '^lane:(.*)')
if consumer == 'unread' then
  local reply = redis.call(
    'XREADGROUP', 'GROUP', GROUP, 'recovery', 'COUNT', 128, 'STREAMS', source, '>')
  for i, found in ipairs(reply and reply[1][2] or {}) do
    entries[i] = found[1]
  end
  consumer = ''
elseif tenant then
  consumer = ''
end

if consumer ~= '' and consumer ~= 'again' then
  for i, pending in ipairs(redis.pcall('XPENDING', source, GROUP, '-', '+', 128, consumer)) do
    entries[i] = pending[1]
  end
  if #entries == 0 then
    redis.pcall('XGROUP', 'DELCONSUMER', source, GROUP, consumer)
  end
end

for _, entry in ipairs(entries) do
  local found = redis.call('XRANGE', source, entry, entry)[1]
  if redis.pcall('XACK', source, GROUP, entry) == 1 and found then
    local fields = as_map(found[2])
    fields.origin = fields.origin or entry
    fields.retried = consumer ~= '' and '1' or fields.retried
    local moved = append_entry(target, fields)
    if tenant then
      enter_lane(target, moved, tenant)
    end
    redis.call('XDEL', source, entry)
    redis.call('SADD', list_of(target), target)
    if consumer ~= '' then
      redis.call('HINCRBY', TAG .. ':statistics', 'all:retries', 1)
    end
  end
end
save_lanes()
return #entries
