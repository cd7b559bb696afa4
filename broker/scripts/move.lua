#!lua flags=allow-oom
-- Moves pending entries to another queue. They get new ids, so whoever held them can no longer
-- commit them, and consumers that are blocked on the other queue wake.
--
-- ARGV  'entry', an entry, and '' or the tenant into whose lane it goes
--   or  'retry' and an entry, which is marked as retried
--   or  'held' and a consumer: some of its entries move, marked as retried
--   or  'unread': some of the entries that no consumer has read move
-- Returns how many entries were looked at.
-- include: shared lanes

local source, target = KEYS[1], on_side_of(KEYS[1], KEYS[2])
local mode, tenant = ARGV[1], ARGV[3] ~= '' and ARGV[3]
local is_retry = mode == 'retry' or mode == 'held'
local MOST_ENTRIES = 128

local function ids_of(rows)
  local ids = {}
  for i, row in ipairs(rows) do
    ids[i] = row[1]
  end
  return ids
end

local function read_unread()
  local reply = redis.call(
    'XREADGROUP', 'GROUP', GROUP, 'recovery', 'COUNT', MOST_ENTRIES, 'STREAMS', source, '>')
  return ids_of(reply and reply[1][2] or {})
end

-- Some of the entries that a consumer holds. If it holds none, it is deleted in this same script,
-- because deleting it later would discard whatever it had been given in the meantime.
local function held_by(consumer)
  local held = ids_of(redis.pcall('XPENDING', source, GROUP, '-', '+', MOST_ENTRIES, consumer))
  if #held == 0 then
    redis.pcall('XGROUP', 'DELCONSUMER', source, GROUP, consumer)
  end
  return held
end

local entries = mode == 'unread' and read_unread() or mode == 'held' and held_by(ARGV[2]) or {ARGV[2]}
for _, entry in ipairs(entries) do
  local found = redis.call('XRANGE', source, entry, entry)[1]
  if redis.pcall('XACK', source, GROUP, entry) == 1 and found then
    local fields = as_map(found[2])
    fields.origin = fields.origin or entry
    fields.retried = is_retry and '1' or fields.retried
    local moved = append_entry(target, fields)
    if tenant then
      enter_lane(target, moved, tenant)
    end
    redis.call('XDEL', source, entry)
    redis.call('SADD', list_of(target), target)
    if is_retry then
      redis.call('HINCRBY', TAG .. ':statistics', 'all:retries', 1)
    end
  end
end
save_lanes()
return #entries
