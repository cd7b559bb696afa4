local GROUP = 'consumers'

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- A delivery belongs to its consumer for as long as its entry is pending. An entry is never
-- delivered twice: taking work back gives it a new entry, so the id is the delivery's epoch.
local function is_pending(queue, entry)
  return redis.pcall('XPENDING', queue, GROUP, entry, entry, 1)[1] ~= nil
end

local function is_finished(state)
  return state and state ~= 'queued' and state ~= 'running'
end

local function unload(load, requests, bytes)
  if requests == 0 then
    return
  elseif redis.call('HINCRBY', load, 'requests', -requests) > 0 then
    redis.call('HINCRBY', load, 'bytes', -bytes)
  else
    redis.call('DEL', load)
  end
end

local function announce_jobs(job_events, keys)
  redis.call('XADD', job_events, 'MAXLEN', '~', 256, '*', 'keys', table.concat(keys, ' '))
  redis.call('EXPIRE', job_events, 60)
end

local function announce_change(changes)
  redis.call('XADD', changes, 'MAXLEN', 1, '*', 'changed', 1)
end
