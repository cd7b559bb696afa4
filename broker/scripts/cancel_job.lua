#!lua flags=allow-oom
-- Cancels a job.
--
-- Returns 1 if this call ended the job.
-- include: shared jobs

local key, message = ARGV[1], ARGV[2]
use_retention(ARGV[3])
local token = ARGV[4] or ''  -- Names the call, which makes it safe to repeat.

if abort_job(key, 'cancelled', 'CANCELLED', message) then
  redis.call('HSET', job_key(key), 'canceller', token)
  save_changes()
  return 1
end
return token ~= '' and redis.call('HGET', job_key(key), 'canceller') == token and 1 or 0
