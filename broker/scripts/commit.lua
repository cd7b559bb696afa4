#!lua flags=allow-oom
-- Publishes responses, for the deliveries that the caller still owns. A final response also
-- acknowledges and deletes its entry, so that it can be published only once. Safe to repeat.
--
-- KEYS  load, progress, job events, then whatever the items refer to
-- ARGV  result TTL in ms, then for each response:
--       queue, entry, bytes admitted, request key, destination (0 for none),
--       the request's first entry (only if it is a job), state ('running' unless final),
--       index, payload
-- Returns the positions, from 0, of the responses whose delivery is no longer the caller's.
-- include: shared.lua

local INBOX_TTL_S = 600
local load, progress, job_events = KEYS[1], KEYS[2], KEYS[3]
local has_progress = redis.call('EXISTS', progress) == 1
local refused, inboxes, jobs, spent = {}, {}, {}, {}
local requests, bytes = 0, 0

local function append(lists, key, value)
  local list = lists[key] or {}
  lists[key], list[#list + 1] = list, value
  return list
end

local function publish_to_job(job, key, origin, state, index, payload)
  local stored = redis.pcall('HMGET', job, 'entry', 'state')
  -- The job may have been aborted, and may even have expired and been submitted anew.
  if stored.err or is_finished(stored[2]) or (stored[1] or origin) ~= origin then
    return
  end
  redis.call('HSET', job, 'state', state, index, payload)
  if state ~= 'running' then
    redis.call('PEXPIRE', job, ARGV[1])
  end
  jobs[#jobs + 1] = key
end

for i = 2, #ARGV, 9 do
  local queue, entry, size, key = KEYS[tonumber(ARGV[i])], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]
  local destination, origin = KEYS[tonumber(ARGV[i + 4])], ARGV[i + 5]
  local state, index, payload = ARGV[i + 6], ARGV[i + 7], ARGV[i + 8]

  local owned, fresh = false, true
  if state ~= 'running' then
    owned = redis.call('XACK', queue, GROUP, entry) == 1
    if owned then
      append(spent, queue, entry)
      if size ~= '0' then
        requests, bytes = requests + 1, bytes + size
      end
      if has_progress then
        redis.call('HDEL', progress, 'attempts:' .. key, 'published:' .. key)
      end
    end
  elseif is_pending(queue, entry) then
    owned, fresh = true, (redis.call('HGET', progress, 'published:' .. key) or '0') == index
    if fresh then
      redis.call('HSET', progress, 'published:' .. key, index + 1)
      has_progress = true
    end
  end

  if not owned then
    refused[#refused + 1] = (i - 2) / 9
  elseif fresh and origin ~= '' then
    publish_to_job(destination, key, origin, state, index, payload)
  elseif fresh and destination then
    local fields = inboxes[destination] or {}
    append(inboxes, destination, string.format('%d', #fields / 2))
    append(inboxes, destination, payload)
  end
end

-- There is no rollback, so a destination that someone broke must not stop the others.
for inbox, fields in pairs(inboxes) do
  redis.pcall('XADD', inbox, '*', unpack(fields))
  redis.call('EXPIRE', inbox, INBOX_TTL_S)
end
for queue, entries in pairs(spent) do
  redis.call('XDEL', queue, unpack(entries))
end
if #jobs > 0 then
  announce_jobs(job_events, jobs)
end
unload(load, requests, bytes)
return refused
