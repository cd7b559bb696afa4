#!lua flags=allow-oom
-- Records that requests are about to run. Only jobs, requests that may have run before, and those
-- under a queue policy or a tenant's limit need it.
--
-- ARGV  how often a retried request may start (-1 for no limit); 1 if this start uses up one of
--       those times, or 0 if it is only checked against the limit; then for each request:
--       queue, entry, request key, its history ('new', 'retried', or 'replayed' if its consumer
--       found it pending on connecting), and its job_origin if it is a job (see jobs.lua)
-- Returns for each: 'run'; 'over' if it is finished or another's; 'exhausted'; or the number of
-- responses that an earlier run published, which this one must not continue.
-- include: shared jobs

local max_retries, is_attempt, requests = tonumber(ARGV[1]), ARGV[2] == '1', ARGV
local FIRST_REQUEST, REQUEST_FIELDS = 3, 5

local PROGRESS, NOW = TAG .. ':progress', whole(now_ms())
local has_waiting = redis.call('HEXISTS', LOAD, 'waiting:rows') == 1

-- For each queue, the entries that this call has seen to be pending. Those of a batch are
-- neighbours, so one command finds several.
local pending = {}
local LOOK_AHEAD = math.min(32, (#requests - FIRST_REQUEST + 1) / REQUEST_FIELDS)

local function is_held(queue, entry)
  local entries = pending[queue] or {}
  pending[queue] = entries
  if not entries[entry] then
    for _, row in ipairs(redis.pcall('XPENDING', queue, GROUP, entry, '+', LOOK_AHEAD)) do
      entries[row[1]] = true
    end
  end
  return entries[entry]
end

-- Adds this start to a job's `attempts`. A first attempt needs no count: see `count_attempts`.
-- A running job starts again only from a retried entry, which its field `run` then names. An entry
-- is delivered once, so a second start from the same one is a repeated call, and is not counted.
local function count_start(job, queue, entry, history)
  local run = history == 'retried' and queue .. ' ' .. entry
  local is_new_run = run and redis.call('HGET', job_key(job.key), 'run') ~= run
  if job.state == 'queued' and job.attempts or job.state == 'running' and is_new_run then
    note_attempts(job.key, count_attempts(job.key) + 1)
  end
  if is_new_run then
    redis.call('HSET', job_key(job.key), 'run', run)
  end
end

-- Which of a request's retries this start is, from 1.
local function retry_number(key)
  if is_attempt then
    return redis.call('HINCRBY', PROGRESS, 'attempts:' .. key, 1)
  end
  return (tonumber(redis.call('HGET', PROGRESS, 'attempts:' .. key)) or 0) + 1
end

local function judge(queue, entry, key, history, job_origin)
  local is_job = job_origin ~= ''
  local job, record
  if is_job then
    job, record = read_job(key)
  end
  if not is_held(queue, entry)
    or is_job and (not job or is_superseded(job.state, job.entry, job_origin)) then
    return 'over'
  end
  if history ~= 'new' then
    local published = redis.call('HGET', PROGRESS, 'published:' .. key)
    if published then
      return tonumber(published)
    elseif history == 'retried' and max_retries >= 0 and retry_number(key) > max_retries then
      return 'exhausted'
    end
  end
  local was_waiting = has_waiting and stop_waiting(key)
  if is_job then
    count_start(job, queue, entry, history)
    redis.call('HSET', record, 'state', 'running', 'started', NOW)
    if job.entry and job.entry ~= entry then
      redis.call('HSET', record, 'moved', queue .. ' ' .. entry)
    end
    refile(job, 'running')
    local deadline = was_waiting and redis.call('HGET', record, 'deadline')
    if deadline then  -- Its queue timeout is over, and only its deadline is left.
      redis.call('ZADD', DEADLINES, deadline, key)
    elseif was_waiting then
      redis.call('ZREM', DEADLINES, key)
    end
  end
  return 'run'
end

local verdicts = {}
for at = FIRST_REQUEST, #requests, REQUEST_FIELDS do
  verdicts[#verdicts + 1] = judge(unpack(requests, at, at + REQUEST_FIELDS - 1))
end
save_changes()
return verdicts
