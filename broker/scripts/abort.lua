#!lua flags=allow-oom
-- Cancels a job.
--
-- ARGV  request key, message, result TTL in ms
-- Returns 1 if this call ended the job.
-- include: shared jobs

return abort_job(ARGV[1], 'cancelled', 'CANCELLED', ARGV[2], ARGV[3]) and 1 or 0
