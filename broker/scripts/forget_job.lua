#!lua flags=allow-oom
-- Deletes a job if it has failed, so that its id can be submitted anew.
--
-- KEYS  the job

if redis.call('HGET', KEYS[1], 'state') == 'failed' then
  redis.call('DEL', KEYS[1])
end
