-- A job set has ended once none of its jobs is unfinished and no submitter holds it open. Its jobs
-- do not expire by themselves: `tend_set` deletes them together, a while after that end.
-- include: retention callbacks

local MOST_EXPIRED = 256
-- Deleting this many of a stream's responses takes about as long as deleting one job.
local RESPONSES_PER_JOB = 100
local EXPIRED_COUNTS = {'expired:succeeded', 'expired:failed', 'expired:cancelled'}

-- The words for the model's job events: see `announce_jobs`.
local news = {}

-- Whether the set is another tenant's.
local function is_foreign(name, tenant)
  local owner = redis.call('HGET', set_key(name), 'tenant')
  return owner and owner ~= (tenant or '')
end

-- Makes the set if it is new. One whose results have expired loses its counts and its options.
local function open_set(name, tenant, callback, keep_ms)
  local set = set_key(name)
  redis.call('HSET', set, 'tenant', tenant or '')
  if redis.call('HDEL', set, 'expired') == 1 then
    redis.call('HDEL', set, 'callback', 'keep', unpack(EXPIRED_COUNTS))
  end
  if callback then
    redis.call('HSET', set, 'callback', callback)
  end
  if keep_ms then
    redis.call('HSET', set, 'keep', whole(keep_ms))
  end
  changed_sets[name] = true
end

-- How many of the set's jobs are in each state, counting those that have expired.
local function count_jobs(name)
  local fields, counts = as_map(redis.call('HGETALL', set_key(name))), {}
  for _, state in ipairs(STATES) do
    counts[state] = (fields[state] or 0) + (fields['expired:' .. state] or 0)
  end
  return counts
end

local latest_positions = {}
-- When a job of this set finishes, which is its position among the set's results. Positions rise
-- even if Redis's clock goes back, since readers resume from them.
local function next_position(name)
  local latest = latest_positions[name] or tonumber(redis.call('HGET', set_key(name), 'latest'))
  latest_positions[name] = math.max(next_moment(), (latest or 0) + 1)
  return latest_positions[name]
end

-- The millisecond at which the first of the holds on the set lapses, if any is left.
local function first_hold(name)
  local holds = set_key(name) .. ':holds'
  while true do
    local holder, lapses_ms = unpack(redis.call('ZRANGE', holds, 0, 0, 'WITHSCORES'))
    if not holder or tonumber(lapses_ms) > now_ms() then
      return lapses_ms
    end
    redis.call('ZREM', holds, holder)
  end
end

local function end_set(name, tenant, callback, keep_ms)
  redis.call('HSET', set_key(name), 'ended', whole(now_us()))
  redis.call('ZADD', SETS, whole(now_ms() + (keep_ms or set_ttl_ms)), name)
  news[#news + 1] = 'ended:' .. name
  -- A submitter that only repeats its jobs opens the set too, but then there is nothing new to tell.
  local latest, told = unpack(redis.call('HMGET', set_key(name), 'latest', 'told'))
  local ending = callback and (latest or '') .. ' ' .. callback
  if ending and ending ~= told then
    redis.call('HSET', set_key(name), 'told', ending)
    local counts = count_jobs(name)
    queue_callback(callback, 'job_set.finished', {
      job_set = name, tenant = tenant ~= '' and tenant or nil,
      succeeded = counts.succeeded, failed = counts.failed, cancelled = counts.cancelled})
  end
end

-- Ends the set, opens it again or deletes it, as its saved counts and its holds say.
local function settle_set(name)
  local set = set_key(name)
  local tenant, queued, running, ended, spent, callback, keep_ms = unpack(redis.call(
    'HMGET', set, 'tenant', 'queued', 'running', 'ended', 'spent', 'callback', 'keep'))
  local held_until_ms = first_hold(name)
  if latest_positions[name] then
    redis.call('HSET', set, 'latest', whole(latest_positions[name]))
    news[#news + 1], latest_positions[name] = 'results:' .. name, nil
  end
  if held_until_ms or (queued or 0) + (running or 0) > 0 then
    redis.call('HDEL', set, 'ended', 'spent')
    redis.call('ZADD', SETS, held_until_ms or '+inf', name)
  elseif not tenant or spent and redis.call('EXISTS', set .. ':results') == 0 then
    redis.call('DEL', set)
    redis.call('ZREM', SETS, name)
  elseif not ended then
    end_set(name, tenant, callback, keep_ms)
  end
end

-- For a set that is due: a hold has lapsed, or its results have expired. Deletes some of those,
-- except for failed jobs that are kept. The set's field `swept` is the last position that has been
-- visited, and `spent` is set once all have been. Unlike `spent`, `expired` outlasts a retry.
-- Returns how much of MOST_EXPIRED it has used.
local function tend_set(name)
  local set = set_key(name)
  local ended, swept = unpack(redis.call('HMGET', set, 'ended', 'swept'))
  changed_sets[name] = true
  if not ended then
    return 0
  end
  local found = redis.call('ZRANGE', set .. ':results', '(' .. (swept or 0), '+inf', 'BYSCORE',
    'LIMIT', 0, MOST_EXPIRED, 'WITHSCORES')
  local used = 0
  for i = 1, #found, 2 do
    local ticket = found[i]
    local key, submitted = read_ticket(ticket)
    local stored, state, kept, count = unpack(
      redis.pcall('HMGET', job_key(key), 'submitted', 'state', 'kept', 'count'))
    if stored ~= submitted then
      unfile(ticket, FINISHED)
    elseif not kept then
      expire_from_set(ticket, state)
    end
    used, swept = used + 1 + math.floor((count or 0) / RESPONSES_PER_JOB), found[i + 1]
    if used >= MOST_EXPIRED then
      break
    end
  end
  redis.call('HSET', set, 'swept', whole(swept or 0), 'expired', 1)
  if used < MOST_EXPIRED then
    redis.call('HSET', set, 'spent', 1)
    redis.call('ZADD', SETS, '+inf', name)
  end
  return used
end
