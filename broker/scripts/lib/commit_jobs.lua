-- What commit.lua does for a job. It adds to that script's `requests` and `bytes`.
-- include: jobs

-- For the keys of jobs that have failed: their requests, and their tracebacks.
local failed_requests, tracebacks = {}, {}

-- Whether a job has been retried, or submitted anew, since this run of it was queued. What PROGRESS
-- and LOAD have under its key is then the later run's.
local function has_successor(key, job_origin)
  local entry = string.sub(job_origin, -1) == '!' and redis.pcall('HGET', job_key(key), 'entry')
  return type(entry) == 'string' and entry .. '!' ~= job_origin
end

-- Returns the job's state if the job has ended without this response.
local function publish_to_job(key, reply, job_origin, state, index, payload)
  local job, request = read_job(key), failed_requests[key]
  if not job or is_superseded(job.state, job.entry, job_origin) then
    if request and job and job.state == 'failed' and (job.entry or '') .. '!' == job_origin then
      keep_late_request(job, request)
    end
    return job and job.state == 'failed' and 'failed' or 'cancelled'
  end
  if store_response(job, reply, state, index, payload, request, tracebacks[key]) then
    requests, bytes = requests + 1, bytes + #payload
  end
end

-- Reads a job's request before its entry is deleted, if the job fails now or has failed already.
local function note_failure(queue, entry, size, key, state, traceback)
  if state == 'failed' or redis.pcall('HGET', job_key(key), 'state') == 'failed' then
    failed_requests[key], tracebacks[key] = request_to_keep(queue, entry, size), traceback
  end
end
