#!lua flags=allow-oom
-- Reads queues as take.lua does, but lets the tenants in each take turns: see lanes.lua.
--
-- A group delivers only in order. So an entry that is taken out of order moves to another
-- stream, and is delivered from there in this same call. Nothing ever waits in that stream.
--
-- ARGV  the consumer; '1' if tenants have weights (see open_turns.lua); and a MessagePack array of:
--         for each queue, how many entries may have been taken from it and from better ranks;
--         for each queue, its rank;
--         false; or some tenants, and then only the others have a turn, one each.
-- Returns 0 if no tenant's request waits, 1 if some may, or 2 if this call was cut short before it
-- had taken any; and what XREADGROUP would.
-- include: shared lanes

local queues, consumer, has_weights = KEYS, ARGV[1], ARGV[2] == '1'
local allowances, ranks, passed_over = unpack(cmsgpack.unpack(ARGV[3]))

-- What one call may spend on dropping runs and lanes that are empty, and on copying requests.
local drops_left, bytes_left = 1024, 8 * 2 ^ 20
-- The reply, as XREADGROUP's; and for each `taken` stream, how many entries have been moved there.
local found, moved = {}, {}

local function read(queue, count)
  local reply = redis.call('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', count, 'STREAMS', queue, '>')
  found[#found + 1] = reply and reply[1] or nil
  return reply and #reply[1][2] or 0
end

-- How far a turn advances a lane's score. The lowest score is served next, so a tenant with twice
-- the weight gets twice the turns.
local function turn_length(tenant)
  if not has_weights or tenant == '' then
    return 1
  end
  local own, others = unpack(redis.call('HMGET', TAG .. ':weights', tenant, '*'))
  return 1 / (own or others or 1)
end

local function has_budget()
  return drops_left > 0 and bytes_left > 0
end

local function move_to_taken(queue, entry)
  local fields = as_map(entry[2])
  fields.origin, fields.request = fields.origin or entry[1], fields.request or ''
  local stream = on_side_of(queue, TAKEN)
  append_entry(stream, fields, 'from', queue)
  redis.call('XDEL', queue, entry[1])
  moved[stream], bytes_left = (moved[stream] or 0) + 1, bytes_left - #fields.request
end

-- Takes the lane's oldest entry and returns true, or else drops the lane. An emptied lane stays
-- until its next turn, so that a tenant gains nothing by sending its requests one at a time.
local function serve(queue, tenant, turn, undelivered)
  local turns, runs = index_keys(queue)
  while has_budget() do
    local run = oldest_run(runs, tenant)
    local entry = first_waiting(queue, run, undelivered)
    if entry then
      move_to_taken(queue, entry)
      if string.match(run, '%S+$') == next_id(entry[1]) then
        redis.call('ZREM', runs, run)
      end
      redis.call('ZADD', turns, turn + turn_length(tenant), tenant)
      return true
    end
    drops_left = drops_left - 1
    if not run then
      redis.call('ZREM', turns, tenant)
      return false
    end
    redis.call('ZREM', runs, run)
  end
end

-- With one lane there is nothing to choose, so the entries are read where they are.
local function serve_only_lane(queue, tenant, turn, count)
  local turns, runs = index_keys(queue)
  local taken = read(queue, count)
  if taken < count or tenant == '' then
    drop_index(queue)
    return taken
  end
  local last = '(' .. tenant .. ' ' .. sortable((read_group(queue))) .. '!'
  local served = redis.call('ZRANGE', runs, '-', last, 'BYLEX', 'LIMIT', 0, 1024)
  if served[1] then
    redis.call('ZREM', runs, unpack(served))
  end
  redis.call('ZADD', turns, turn + turn_length(tenant), tenant)
  redis.call('HSET', INDEXED, queue .. ' clock', turn)
  return taken
end

local function serve_in_turns(queue, count, undelivered)
  local turns, taken = index_keys(queue), 0
  while taken < count and has_budget() do
    local tenant, turn, other = unpack(redis.call('ZRANGE', turns, 0, 1, 'WITHSCORES'))
    if not other then
      return taken + serve_only_lane(queue, tenant or '', turn, count - taken)
    elseif serve(queue, tenant, turn, undelivered) then
      redis.call('HSET', INDEXED, queue .. ' clock', turn)
      taken = taken + 1
    end
  end
  return taken
end

-- Takes one entry from each lane that is not `passed_over`, up to `count` in all.
local function serve_others(queue, count, undelivered)
  local turns, taken, is_passed_over = index_keys(queue), 0, {}
  for _, tenant in ipairs(passed_over) do
    is_passed_over[tenant] = true
  end
  local lanes = redis.call('ZRANGE', turns, 0, #passed_over + count - 1, 'WITHSCORES')
  for i = 1, #lanes, 2 do
    if taken < count and not is_passed_over[lanes[i]] and serve(queue, lanes[i], lanes[i + 1], undelivered) then
      taken = taken + 1
    end
  end
  return taken
end

-- Takes up to `count` entries, and returns how many. `tail` is the id at which the queue's index
-- ends, or false if the queue has none, and so is read in order.
local function take(queue, count, tail)
  if not tail then
    return passed_over and 0 or read(queue, count)
  end
  -- What has been appended since the last tenant's request has no tenant.
  local last = redis.call('XREVRANGE', queue, '+', tail, 'COUNT', 1)[1]
  if last then
    add_run(queue, '', tail, next_id(last[1]), redis.call('HGET', INDEXED, queue .. ' clock'))
    redis.call('HSET', INDEXED, queue, next_id(last[1]))
  end
  local taken = (passed_over and serve_others or serve_in_turns)(queue, count, (read_group(queue)))
  keep_index(queue)
  return taken
end

local tails = redis.call('HMGET', INDEXED, unpack(queues))
local taken, taken_before_rank = 0, 0
for i, queue in ipairs(queues) do
  if ranks[i] ~= ranks[i - 1] then
    taken_before_rank = taken
  end
  if allowances[i] > taken_before_rank and has_budget() then
    taken = taken + take(queue, allowances[i] - taken_before_rank, tails[i])
  end
end
-- Deliver what has been moved, and put it first in the reply.
for stream, count in pairs(moved) do
  redis.pcall('XGROUP', 'CREATE', stream, GROUP, '0')
  redis.call('SADD', list_of(stream), stream)
  read(stream, count)
  table.insert(found, 1, table.remove(found))
end
return {taken == 0 and not has_budget() and 2 or redis.call('EXISTS', INDEXED), found}
