#!lua flags=allow-oom
-- Ends an unfinished job with an error. Its entry is deleted if nobody has taken it; otherwise
-- its consumer finds the job finished, and publishes nothing.
--
-- KEYS  load, job events, job, the queue that the job names
-- ARGV  request key, state, payload, result TTL in ms
-- Returns 1 if this call ended the job.
-- include: shared.lua

local load, job_events, job, queue = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local state, entry, size = unpack(redis.call('HMGET', job, 'state', 'entry', 'size'))
if not state or is_finished(state) then
  return 0
end
if entry and not is_pending(queue, entry) and redis.call('XDEL', queue, entry) == 1 then
  unload(load, 1, tonumber(size))
end
redis.call('HSET', job, 'state', ARGV[2], '0', ARGV[3])
redis.call('PEXPIRE', job, ARGV[4])
announce_jobs(job_events, {ARGV[1]})
return 1
