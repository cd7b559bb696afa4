-- Tenants' requests lie in the same streams as all others, where a consumer of any release finds
-- them. Beside each queue is an index of whose they are, by which turns.lua takes them out of
-- order. If an index is lost, its requests only count as having no tenant.
--
-- A lane is one tenant's entries in one queue, and a run is a range of ids that are all in one
-- lane. Entries that no script has put in a lane make up the lane ''.

-- A hash. For each queue with an index: its tail, which is the id at which its runs end; and under
-- '<queue> clock', the turn that was last taken.
local INDEXED = TAG .. ':lanes'
-- The stream of the entries that consumers have taken out of order.
local TAKEN = TAG .. ':queue:taken'
local INDEX_TTL_S = 7 * 24 * 3600
-- A coordinator that holds this many requests may have stopped reading.
local MANY_HELD = 64

-- A sorted set of the queue's lanes, each scored by its next turn; and one of its runs, each as
-- '<tenant> <stop, padded> <first id> <stop>', so that they sort by lane and then by age.
local function index_keys(queue)
  local suffix = string.sub(queue, #TAG + #':queue' + 1)
  return TAG .. ':lanes:turns' .. suffix, TAG .. ':lanes:runs' .. suffix
end

local function next_id(entry)
  local ms, number = string.match(entry, '(%d+)-(%d+)')
  return ms .. '-' .. whole(number + 1)
end

local function sortable(entry)
  local ms, number = string.match(entry, '(%d+)-(%d+)')
  return string.format('%015d%09d', ms, number)
end

-- The first id that the queue's group has not delivered, and how many entries are pending.
local function read_group(queue)
  for _, flat in ipairs(redis.pcall('XINFO', 'GROUPS', queue)) do
    local group = as_map(flat)
    if group.name == GROUP then
      return next_id(group['last-delivered-id']), group.pending
    end
  end
  return '0-1', 0
end

local function oldest_run(runs, tenant)
  return redis.call('ZRANGE', runs, '[' .. tenant .. ' ', '(' .. tenant .. '!', 'BYLEX', 'LIMIT', 0, 1)[1]
end

-- Whether the group has read past this run, or there is no run.
local function is_delivered(run, undelivered)
  return not run or string.match(run, ' (%d+) ') <= sortable(undelivered)
end

-- The run's first entry that waits, if any does.
local function first_waiting(queue, run, undelivered)
  if not is_delivered(run, undelivered) then
    local first, stop = string.match(run, '(%S+) (%S+)$')
    first = sortable(first) > sortable(undelivered) and first or undelivered
    return redis.call('XRANGE', queue, first, '(' .. stop, 'COUNT', 1)[1]
  end
end

-- A new lane begins at `turn`.
local function add_run(queue, tenant, first, stop, turn)
  local turns, runs = index_keys(queue)
  redis.call('ZADD', runs, 0, table.concat({tenant, sortable(stop), first, stop}, ' '))
  redis.call('ZADD', turns, 'NX', turn, tenant)
end

local function keep_index(queue)
  for _, key in ipairs({INDEXED, index_keys(queue)}) do
    redis.call('EXPIRE', key, INDEX_TTL_S)
  end
end

local function drop_index(queue)
  if redis.call('HDEL', INDEXED, queue, queue .. ' clock') > 0 then
    redis.call('DEL', index_keys(queue))
  end
end

-- Consumers of 0.1.0 leave the runs that they have served. If those are most runs, drop some.
local function sweep_runs(queue, length, undelivered, count)
  local _, runs = index_keys(queue)
  local most = 2 * length + 64
  if redis.call('ZRANGE', runs, most, most)[1] then
    local from = now_us() % most
    for _, run in ipairs(redis.call('ZRANGE', runs, from, from + count)) do
      if not first_waiting(queue, run, undelivered) then
        redis.call('ZREM', runs, run)
      end
    end
  end
end

-- For each queue, the runs that this call has appended, and their number of entries.
local new_runs = {}

-- Notes whose a new entry is. A script that calls this calls `save_lanes` last.
local function enter_lane(queue, entry, tenant)
  local added = new_runs[queue] or {entries = 0}
  local run = added[#added]
  if not (run and run.tenant == tenant and run.stop == entry) then
    run = {tenant = tenant, first = entry}
    added[#added + 1] = run
  end
  run.stop, added.entries, new_runs[queue] = next_id(entry), added.entries + 1, added
end

local function save_lanes()
  for queue, added in pairs(new_runs) do
    local tail, clock = unpack(redis.call('HMGET', INDEXED, queue, queue .. ' clock'))
    local length, undelivered, pending = redis.call('XLEN', queue), read_group(queue)
    local is_behind = length - pending > added.entries
    local _, runs = index_keys(queue)
    local has_newcomer = false
    if not tail then  -- The requests that were there already have had their turn.
      tail, clock = added[1].first, 0
      if is_behind then
        add_run(queue, '', '0-1', tail, 1)
      end
    end
    for _, run in ipairs(added) do
      if tail ~= run.first and redis.call('XRANGE', queue, tail, '(' .. run.first, 'COUNT', 1)[1] then
        add_run(queue, '', tail, run.first, clock)
      end
      has_newcomer = has_newcomer or is_delivered(oldest_run(runs, run.tenant), undelivered)
      add_run(queue, run.tenant, run.first, run.stop, clock)
      tail = run.stop
    end
    redis.call('HSET', INDEXED, queue, tail, queue .. ' clock', clock)
    keep_index(queue)
    sweep_runs(queue, length, undelivered, 8 * #added)
    -- Otherwise a consumer learns that there are tenants by reading this very request.
    if has_newcomer and (is_behind or pending + redis.call('XLEN', on_side_of(queue, TAKEN)) >= MANY_HELD) then
      notify('turns', '')
    end
  end
end
