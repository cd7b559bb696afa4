#!lua flags=allow-oom
-- The actions of a consumer group that reads a named stream of responses: see `GroupMember` in
-- queue/reply_streams.py. An entry is deleted once every group has acknowledged it.
-- include: shared

local stream, action, group = KEYS[1], ARGV[1], ARGV[2]  -- The action's own arguments follow.

local function is_after(a, b)
  local a_ms, a_number = string.match(a, '(%d+)-(%d+)')
  local b_ms, b_number = string.match(b, '(%d+)-(%d+)')
  return a_ms + 0 > b_ms + 0 or (a_ms == b_ms and a_number + 0 > b_number + 0)
end

local function read_groups()
  local groups = {}
  for i, flat in ipairs(redis.pcall('XINFO', 'GROUPS', stream)) do
    groups[i] = as_map(flat)
  end
  return groups
end

-- Deletes those of the entries that every group has acknowledged, and takes them off the load.
-- `done` may name a group that has just acknowledged them all, and so need not be asked.
local function delete_acknowledged(groups, entries, sizes, done)
  local spent, bytes = {}, 0
  for i, entry in ipairs(#groups > 0 and entries or {}) do
    local is_needed = false
    for _, other in ipairs(groups) do
      is_needed = is_needed or other.name ~= done and (is_after(entry, other['last-delivered-id'])
        or redis.call('XPENDING', stream, other.name, entry, entry, 1)[1])
    end
    -- What `done` has only just acknowledged is known to be there, so one command deletes it all.
    if not is_needed and (done or redis.call('XDEL', stream, entry) == 1) then
      spent[#spent + 1], bytes = entry, bytes + sizes[i]
    end
  end
  if done and spent[1] then
    redis.call('XDEL', stream, unpack(spent))
  end
  add_load(-#spent, -bytes)
end

local actions = {}

function actions.join()
  local reply = redis.pcall('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
  return reply.err and not string.find(reply.err, 'BUSYGROUP') and reply or nil
end

-- Forgets consumers that have gone, and takes over up to `count` deliveries whose consumer has not
-- renewed them for `lease_ms`. Returns nil if the group is gone.
function actions.claim(consumer, lease_ms, count)
  local consumers = redis.pcall('XINFO', 'CONSUMERS', stream, group)
  if consumers.err then
    return nil
  end
  for _, flat in ipairs(consumers) do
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

local function pending_for(consumer)
  return redis.pcall('XPENDING', stream, group, '-', '+', 1000000, consumer)
end

-- Renews the deliveries that a consumer knows of. Any other was in a reply that got lost, or Redis
-- has lost its acknowledgement, and it is left to be claimed.
function actions.renew(consumer, entries)
  local known = {}
  for entry in string.gmatch(entries, '%S+') do
    known[entry] = true
  end
  for _, row in ipairs(pending_for(consumer)) do
    if known[row[1]] then
      redis.call('XCLAIM', stream, group, consumer, 0, row[1], 'JUSTID')
    end
  end
end

-- Marks the consumer's deliveries as idle for a whole lease, so that others can claim them at once.
function actions.leave(consumer, lease_ms)
  local rows = pending_for(consumer)
  for _, row in ipairs(rows) do
    redis.call('XCLAIM', stream, group, consumer, 0, row[1], 'IDLE', lease_ms, 'JUSTID')
  end
  if #rows == 0 then
    redis.pcall('XGROUP', 'DELCONSUMER', stream, group, consumer)
  end
end

-- The arguments are the entries' ids, and then the size of each.
function actions.ack(...)
  local given = {...}
  local entries, sizes = {unpack(given, 1, #given / 2)}, {unpack(given, #given / 2 + 1)}
  local is_new = redis.call('XACK', stream, group, unpack(entries)) == #entries
  delete_acknowledged(read_groups(), entries, sizes, is_new and group)
end

function actions.delete()
  return redis.pcall('XGROUP', 'DESTROY', stream, group) == 1 and 1 or 0
end

-- Deletes some of the entries that only a deleted group was holding. Returns where to go on.
function actions.sweep(from)
  local groups = read_groups()
  local entries = redis.call('XRANGE', stream, from, '+', 'COUNT', 64)
  local ids, sizes = {}, {}
  for i, entry in ipairs(entries) do
    ids[i], sizes[i] = entry[1], #entry[2][2]
  end
  delete_acknowledged(groups, ids, sizes)
  if #groups == 0 and redis.call('XLEN', stream) == 0 then
    redis.call('DEL', stream)
  end
  return #entries > 0 and #groups > 0 and '(' .. entries[#entries][1]
end

return actions[action](unpack(ARGV, 3))
