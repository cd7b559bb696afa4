#!lua flags=allow-oom
-- What the consumers of a named stream of responses do.
--
-- KEYS  the stream
-- ARGV  an action, the group, and the action's own arguments
-- include: shared

local stream, group = KEYS[1], ARGV[2]

local function is_after(a, b)
  local a_ms, a_number = string.match(a, '(%d+)-(%d+)')
  local b_ms, b_number = string.match(b, '(%d+)-(%d+)')
  return a_ms + 0 > b_ms + 0 or (a_ms == b_ms and a_number + 0 > b_number + 0)
end

local function delete_if_all_have_it(groups, entry, size)
  for _, flat in ipairs(groups) do
    local other = as_map(flat)
    if is_after(entry, other['last-delivered-id'])
      or redis.call('XPENDING', stream, other.name, entry, entry, 1)[1] then
      return
    end
  end
  if #groups > 0 and redis.call('XDEL', stream, entry) == 1 then
    add_load(-1, -size)
  end
end

local actions = {}

-- Creates the group if need be, forgets consumers that have gone, and takes over up to `count`
-- deliveries whose consumer has not renewed them for `lease_ms`.
function actions.claim(consumer, lease_ms, count)
  redis.pcall('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
  for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    local other = as_map(flat)
    if other.pending == 0 and other.idle > 60000 then
      redis.call('XGROUP', 'DELCONSUMER', stream, group, other.name)
    end
  end
  local claimed = {}
  for _, row in ipairs(redis.call('XPENDING', stream, group, 'IDLE', lease_ms, '-', '+', count)) do
    claimed[#claimed + 1] = redis.call('XCLAIM', stream, group, consumer, 0, row[1])[1]
  end
  return claimed
end

-- Sets how long a consumer's deliveries count as idle: 0 renews them, and a lease gives them up.
function actions.hold(consumer, idle_ms)
  for _, row in ipairs(redis.pcall('XPENDING', stream, group, '-', '+', 1000000, consumer)) do
    redis.call('XCLAIM', stream, group, consumer, 0, row[1], 'IDLE', idle_ms, 'JUSTID')
  end
end

-- Takes pairs of an entry and its size.
function actions.ack(...)
  local pairs_given, groups = {...}, redis.pcall('XINFO', 'GROUPS', stream)
  for i = 1, #pairs_given, 2 do
    if redis.call('XACK', stream, group, pairs_given[i]) == 1 then
      delete_if_all_have_it(groups, pairs_given[i], pairs_given[i + 1])
    end
  end
end

function actions.delete()
  return redis.pcall('XGROUP', 'DESTROY', stream, group) == 1 and 1 or 0
end

-- Deletes some of the entries that only a deleted group was holding. Returns where to go on.
function actions.sweep(from)
  local groups = redis.call('XINFO', 'GROUPS', stream)
  local entries = redis.call('XRANGE', stream, from, '+', 'COUNT', 64)
  for _, entry in ipairs(entries) do
    delete_if_all_have_it(groups, entry[1], #entry[2][2])
  end
  return #entries > 0 and #groups > 0 and '(' .. entries[#entries][1]
end

return actions[ARGV[1]](unpack(ARGV, 3))
