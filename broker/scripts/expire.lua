#!lua flags=allow-oom
-- Does a bounded share of a model's housekeeping: ends the jobs whose deadline or queue timeout has
-- passed, and clears away what has expired. Any role or client may call it.
--
-- ARGV  the model, as messages name it; the retention; and 'info' if the caller may use INFO
-- Returns 0 if more is due already; or else 1 while the model has job sets, which only this
-- script can delete, or failed jobs that are kept; or nil.
-- include: shared catch_up callback_limit

local model = ARGV[1]
use_retention(ARGV[2])

local now = now_ms()
local function due(key, most)
  return redis.call('ZRANGEBYSCORE', key, '-inf', whole(now), 'LIMIT', 0, most)
end

local function read_maxmemory()
  local info = ARGV[3] and redis.pcall('INFO', 'memory')
  return type(info) == 'string' and tonumber(string.match(info, '\nmaxmemory:(%d+)'))
end

-- Each of these returns whether it has more to do.

local function end_overdue_jobs()
  local copied_bytes = 0
  for _, key in ipairs(due(DEADLINES, 64)) do
    local deadline = tonumber(redis.call('HGET', job_key(key), 'deadline')) or math.huge
    local what = deadline <= now and ': the deadline passed' or ': the queue timeout passed'
    copied_bytes = copied_bytes + (abort_job(key, 'failed', 'DEADLINE_EXCEEDED', model .. what) or 0)
    if copied_bytes > MOST_BYTES_COPIED then
      break
    end
  end
  return due(DEADLINES, 1)[1]
end

local function unfile_expired_jobs()
  local count, members = 0, due(EXPIRIES, MOST_EXPIRED)
  for _, member in ipairs(members) do
    for ticket in string.gmatch(member, '%S+') do
      unfile(ticket, FINISHED)
      count = count + 1
    end
    redis.call('ZREM', EXPIRIES, member)
    if count >= MOST_EXPIRED then
      return true
    end
  end
end

local function tend_sets()
  local names, jobs = due(SETS, 32), 0
  for _, name in ipairs(names) do
    jobs = jobs + (jobs < MOST_EXPIRED and tend_set(name) or 0)
  end
  return names[1]
end

local function catch_up_with_all()
  return catch_up(false, LONG_LOOK)
end

local function limit_callbacks()
  return drop_excess_callbacks(read_maxmemory)
end

heed_maxmemory(read_maxmemory)
local has_more = false
local chores = {
  end_overdue_jobs, catch_up_with_all, unfile_expired_jobs, evict_failures, tend_sets,
  restore_index_expiry, limit_callbacks}
for _, chore in ipairs(chores) do
  has_more = chore() or has_more
  save_changes()
end
return has_more and 0 or redis.call('EXISTS', SETS, KEPT) > 0 and 1 or nil
