#!lua flags=allow-oom
-- Ends some of the jobs whose deadline or queue timeout has passed. Any role may call it.
--
-- Returns the ms until the next job is due, which is 0 or less if one is already; or nil.
-- include: shared jobs

local model, result_ttl_ms = ARGV[1], ARGV[2]  -- The model is as messages name it.

local now = now_ms()
for _, key in ipairs(redis.call('ZRANGEBYSCORE', DEADLINES, '-inf', whole(now), 'LIMIT', 0, 64)) do
  local deadline = tonumber(redis.call('HGET', job_key(key), 'deadline')) or math.huge
  local what = deadline <= now and ': the deadline passed' or ': the queue timeout passed'
  abort_job(key, 'failed', 'DEADLINE_EXCEEDED', model .. what, result_ttl_ms)
end
local first = redis.call('ZRANGE', DEADLINES, 0, 0, 'WITHSCORES')[2]
return first and first - now
