#!lua flags=allow-oom
-- Cancels a job.
--
-- ARGV  request key, message, result TTL in ms, and optionally a token that makes it safe to repeat
-- Returns 1 if this call ended the job.
-- include: shared jobs

local job, token = job_key(ARGV[1]), ARGV[4] or ''
if abort_job(ARGV[1], 'cancelled', 'CANCELLED', ARGV[2], ARGV[3]) then
  redis.call('HSET', job, 'canceller', token)
  return 1
end
return token ~= '' and redis.call('HGET', job, 'canceller') == token and 1 or 0
