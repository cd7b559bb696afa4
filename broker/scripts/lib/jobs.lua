local function job_key(key)
  return TAG .. ':job:' .. key
end

local function is_finished(state)
  return state and state ~= 'queued' and state ~= 'running'
end

-- A job may have been aborted, may have expired after that, and may even have been submitted anew.
-- `origin` is a request's first entry, followed by '!' if the admit script made a record for it.
local function is_superseded(state, entry, origin)
  if entry or string.sub(origin, -1) == '!' then
    return is_finished(state) or (entry or '') .. '!' ~= origin
  end
  return is_finished(state)
end

local function announce_jobs(keys)
  if #keys > 0 then
    local events = TAG .. ':job-events'
    redis.call('XADD', events, 'MAXLEN', '~', 256, '*', 'keys', table.concat(keys, ' '))
    redis.call('EXPIRE', events, 60)
  end
end

local has_deadlines

-- Returns whether the response went to a stream, where the caller must count it as load.
local function store_response(key, reply, state, index, payload, ttl_ms)
  local job, is_in_stream = job_key(key), false
  if reply == 'job' then
    redis.call('HSET', job, 'state', state, 'count', whole(index + 1), whole(index), payload)
  else
    redis.call('HSET', job, 'state', state, 'count', whole(index + 1), 'reply', reply)
    if state == 'failed' or state == 'cancelled' then  -- Whoever fetches the job learns why.
      redis.call('HSET', job, 'error', payload)
    end
    local added = redis.pcall('XADD', TAG .. ':' .. reply, '*', 'response', payload)
    is_in_stream = type(added) == 'string'
  end
  if state ~= 'running' then
    redis.call('PEXPIRE', job, ttl_ms)
    has_deadlines = has_deadlines or redis.call('EXISTS', DEADLINES)
    if has_deadlines == 1 then
      redis.call('ZREM', DEADLINES, key)
    end
  end
  return is_in_stream
end

-- Ends an unfinished job with an error. Its consumer, if it has one, publishes nothing more.
local function abort_job(key, state, code, message, ttl_ms)
  local was, id, reply, count, queue, entry, size, version = unpack(redis.call(
    'HMGET', job_key(key), 'state', 'id', 'reply', 'count', 'queue', 'entry', 'size', 'version'))
  if not was or is_finished(was) then
    redis.call('ZREM', DEADLINES, key)
    return false
  end
  local index = tonumber(count) or 0
  local response = {v = 1, key = key, id = id or '', index = index, final = true}
  response.error = {code, message}
  local payload = cmsgpack.pack(response)
  if store_response(key, reply or 'job', state, index, payload, ttl_ms) then
    add_load(1, #payload)
  end
  local reason = state == 'cancelled' and 'CANCELED' or 'REJECTED'
  local counter = version and 'v' .. version .. ':failures:' .. reason
  withdraw(key, key .. '@' .. (entry or ''), queue or '', entry, size, counter)
  announce_jobs({key})
  return true
end
