#!lua flags=allow-oom
-- Deletes a job if it has failed, so that its id can be submitted anew.

local job = KEYS[1]
if redis.call('HGET', job, 'state') == 'failed' then
  redis.call('DEL', job)
end
