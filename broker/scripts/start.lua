#!lua flags=allow-oom
-- Records that requests are about to run. Only jobs, requests that may have run before, and those
-- of a model with a queue policy need it.
--
-- ARGV  how often a retried request may start (-1 for no limit), then for each request:
--       queue, entry, request key, 1 if it is retried or 2 if its consumer found it pending on
--       connecting, and for a job its origin (see jobs.lua)
-- Returns for each: 'run'; 'over' if it is finished or another's; 'exhausted'; or the number of
-- responses that an earlier run published, which this one must not continue.
-- include: shared jobs

local PROGRESS, max_retries = TAG .. ':progress', tonumber(ARGV[1])
local NOW = whole(now_ms())

local function judge(queue, entry, key, retried, origin)
  local is_job = origin ~= ''
  local job = is_job and redis.pcall('HMGET', job_key(key), 'state', 'deadline', 'entry') or {}
  if not is_pending(queue, entry) or job.err or is_job and is_superseded(job[1], job[3], origin) then
    return 'over'
  end
  if retried ~= '0' then
    local published = redis.call('HGET', PROGRESS, 'published:' .. key)
    if published then
      return tonumber(published)
    elseif retried == '1' and max_retries >= 0
      and redis.call('HINCRBY', PROGRESS, 'attempts:' .. key, 1) > max_retries then
      return 'exhausted'
    end
  end
  local was_waiting = stop_waiting(key)
  if is_job then
    redis.call('HSET', job_key(key), 'state', 'running', 'started', NOW)
    if was_waiting and job[2] then  -- Its queue timeout is over, and only its deadline is left.
      redis.call('ZADD', DEADLINES, job[2], key)
    elseif was_waiting then
      redis.call('ZREM', DEADLINES, key)
    end
  end
  return 'run'
end

local verdicts = {}
for i = 2, #ARGV, 5 do
  verdicts[#verdicts + 1] =
    judge(ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3], ARGV[i + 4])
end
return verdicts
