-- Reads jobs' records and changes their states. A script that changes any job calls
-- `save_changes` last.
-- include: job_sets

-- Whether a queued request no longer belongs to its job, which has ended, has expired, or has been
-- submitted anew. `state` and `entry` are from the job's record. `job_origin` is the request's
-- first entry, followed by '!' if the admit script made a record for it.
local function is_superseded(state, entry, job_origin)
  if entry or string.sub(job_origin, -1) == '!' then
    return is_finished(state) or (entry or '') .. '!' ~= job_origin
  end
  return is_finished(state)
end

local PLAIN_FIELDS = {'state', 'entry', 'submitted', 'more'}
local ALL_FIELDS = {'state', 'entry', 'submitted', 'more', 'tenant', 'set', 'callback', 'attempts'}
local fields_read = PLAIN_FIELDS

-- A job's record as far as its changes of state need it, or nil if its key holds something else.
-- The field `more` marks a record that has a tenant, a set, a callback or attempts. Most have none,
-- so those four are not sought until this call meets such a record.
local function read_job(key)
  local record = job_key(key)
  local f = redis.pcall('HMGET', record, unpack(fields_read))
  if f[4] and fields_read == PLAIN_FIELDS then
    fields_read = ALL_FIELDS
    return read_job(key)
  elseif f[4] then
    return {
      key = key, state = f[1], entry = f[2], submitted = f[3], tenant = f[5], set = f[6],
      callback = f[7], attempts = f[8]}, record
  end
  return not f.err and {key = key, state = f[1], entry = f[2], submitted = f[3]} or nil, record
end

-- How often a job has started. A first start sets only `started`, and no `attempts`.
local function count_attempts(key)
  local attempts, started = unpack(redis.call('HMGET', job_key(key), 'attempts', 'started'))
  return tonumber(attempts) or started and 1 or 0
end

local function note_attempts(key, attempts)
  redis.call('HSET', job_key(key), 'attempts', whole(attempts), 'more', '1')
end

local ONLY_QUEUED = {'queued'}

-- Moves an unfinished job to the indexes of another state, and returns its ticket. A job that an
-- older client stored gets its ticket here. One from a plain XADD has no id to be listed under.
local function refile(job, state)
  if not job.submitted and job.entry then
    job.submitted = whole(string.match(job.entry, '%d+') * 1000 + next_moment() % 1000)
    redis.call('HSET', job_key(job.key), 'submitted', job.submitted)
  elseif not job.submitted then
    return nil
  end
  local found = changes_for(job.tenant, job.set)
  local ticket = ticket_of(job.key, job.submitted, job.tenant, job.set)
  -- The record may not say which index has the ticket, since 0.1.0 changes only the record.
  append(found.removed, state == 'running' and ONLY_QUEUED or UNFINISHED, ticket)
  append(found.added, state, job.submitted, ticket)
  return ticket
end

-- For a job that has run, and now waits in Redis to run again.
local function requeue_job(key, origin)
  local job, record = read_job(key)
  if job and job.state == 'running' and not is_superseded(job.state, job.entry, origin) then
    note_attempts(key, count_attempts(key))
    redis.call('HSET', record, 'state', 'queued')
    refile(job, 'queued')
  end
end

local function queue_job_callback(job, state, response)
  local data = {
    id = redis.call('HGET', job_key(job.key), 'id'), status = state, tenant = job.tenant or nil,
    attempts = count_attempts(job.key)}
  -- Lua's MessagePack has no binary type, but a failure has no outputs.
  local is_read, fields = pcall(cmsgpack.unpack, state ~= 'succeeded' and response or '')
  if is_read and fields and fields.error then
    local message = fields.error[2]
    if #message > 1000 then  -- The cut must not leave part of a character.
      message = string.gsub(string.sub(message, 1, 1000), '[\192-\255][\128-\191]*$', '')
    end
    data.error = {code = fields.error[1], message = message}
  end
  queue_callback(job.callback, 'job.' .. state, data)
end

local expires_ms, shared_ending

-- Indexes a job that has ended, sees to how long it stays, and queues its callback. If it failed,
-- it may have a request and a traceback to keep.
local function file_ending(job, record, state, finished, response, request, traceback)
  local key, set, ticket = job.key, job.set, refile(job, state)
  local is_kept = ticket and state == 'failed'
    and keep_failure(key, ticket, set, request, traceback or '', #response)
  if set then
    append(changes_for(job.tenant, set).results, 'ZADD', finished, ticket)
  elseif not is_kept then
    redis.call('PEXPIRE', record, result_ttl_ms)
    expires_ms = expires_ms or now_ms() + result_ttl_ms
    if ticket and state == 'failed' then
      redis.call('ZADD', EXPIRIES, whole(expires_ms), ticket)
    elseif ticket then
      append(expiring, expires_ms, ticket)
    end
  end
  if job.callback then
    queue_job_callback(job, state, response)
  end
end

local function time_of_ending(job)
  shared_ending = shared_ending or whole(next_moment())
  return job.set and whole(next_position(job.set)) or shared_ending
end

local has_deadlines

-- Stores a job's response and new state. Returns true if it went to a stream, and so adds load.
local function store_response(job, reply, state, index, payload, request, traceback)
  local record, is_in_stream = job_key(job.key), false
  local field, value, count = '0', payload, '1'
  if index > 0 then
    field, count = whole(index), whole(index + 1)
  end
  if reply ~= 'job' then
    field, value = 'reply', reply
    if state == 'failed' or state == 'cancelled' then  -- Whoever fetches the job learns why.
      redis.call('HSET', record, 'error', payload)
    end
    local added = redis.pcall('XADD', TAG .. ':' .. reply, '*', 'response', payload)
    is_in_stream = type(added) == 'string'
  end
  if state == 'running' then
    redis.call('HSET', record, 'state', state, 'count', count, field, value)
  else
    local finished = time_of_ending(job)
    redis.call('HSET', record, 'state', state, 'count', count, field, value, 'finished', finished)
    file_ending(job, record, state, finished, payload, request, traceback)
    has_deadlines = has_deadlines or redis.call('EXISTS', DEADLINES)
    if has_deadlines == 1 then
      redis.call('ZREM', DEADLINES, job.key)
    end
  end
  if news[#news] ~= job.key then
    news[#news + 1] = job.key
  end
  return is_in_stream
end

-- What one script may spend on the requests of the jobs that it aborts.
local MOST_BYTES_COPIED, BYTES_FREED_PER_BYTE_COPIED = 2 ^ 20, 64

-- An unfinished job's request: in its first entry, or where its record says that it has `moved`.
local function find_request(job, queue, size, moved)
  if moved then
    local to, entry = string.match(moved, '(%S+) (%S+)')
    return request_to_keep(to, entry, size)
  end
  return job.entry and request_to_keep(queue, job.entry, size)
end

-- Ends an unfinished job with an error. Its consumer, if it has one, publishes nothing more.
-- Returns what that has cost, as so many bytes copied; or false if the job had ended already.
local function abort_job(key, state, code, message)
  local job = read_job(key)
  if not job or not job.state or is_finished(job.state) then
    redis.call('ZREM', DEADLINES, key)
    return false
  end
  local id, reply, count, queue, size, version, moved = unpack(redis.call(
    'HMGET', job_key(key), 'id', 'reply', 'count', 'queue', 'size', 'version', 'moved'))
  local index = tonumber(count) or 0
  local response = {v = 1, key = key, id = id or '', index = index, final = true}
  response.error = {code, message}
  local payload = cmsgpack.pack(response)
  local request = state == 'failed' and find_request(job, queue, size, moved)
  if store_response(job, reply or 'job', state, index, payload, request) then
    add_load(1, #payload)
  end
  local reason = state == 'cancelled' and 'CANCELED' or 'REJECTED'
  local counter = version and 'v' .. version .. ':failures:' .. reason
  withdraw(key, key .. '@' .. (job.entry or ''), queue or '', job.entry, size, counter)
  return #(request or '') + (size or 0) / BYTES_FREED_PER_BYTE_COPIED
end

-- Deletes a finished job with all that refers to it.
local function delete_job(key)
  local job, kept = read_job(key), redis.call('HGET', job_key(key), 'kept')
  if job.submitted then
    local ticket = ticket_of(key, job.submitted, job.tenant, job.set)
    unfile(ticket, STATES)
    if kept then
      stop_keeping(kept_ticket(ticket, kept))
    else
      redis.call('ZREM', EXPIRIES, ticket)
    end
  end
  redis.call('DEL', job_key(key))
  -- A consumer may still hold the run that was ended, and the next must not go on from that one.
  redis.call('HDEL', TAG .. ':progress', 'attempts:' .. key, 'published:' .. key)
end

-- Wakes the clients that wait. A word is a job's key, 'results:<job set>' or 'ended:<job set>'.
local function announce_jobs()
  local events = TAG .. ':job-events'
  redis.call('XADD', events, 'MAXLEN', '~', 256, '*', 'keys', table.concat(news, ' '))
  redis.call('EXPIRE', events, 60)
  news = {}
end

local function save_changes()
  save_indexes()
  if has_kept_more then
    has_kept_more = false
    evict_failures()
    save_indexes()
  end
  for name in pairs(changed_sets) do
    settle_set(name)
    changed_sets[name] = nil
  end
  if news[1] then
    announce_jobs()
  end
end
