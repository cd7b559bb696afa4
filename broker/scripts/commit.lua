#!lua flags=allow-oom
-- Publishes responses, for the deliveries that the caller still owns. A final response also
-- acknowledges and deletes its entry, so that it can be published only once. Safe to repeat.
--
-- ARGV  result TTL in ms, sequence TTL in ms, the consumer, a MessagePack array, and
--       then each response. The array has for each: queue, entry, bytes admitted, request key,
--       reply ('' for none), origin (see jobs.lua), state ('running' unless final), index, '' or
--       '<sequence> <its next owner>', and unless the index is 0, the request's id
-- Returns for each response that was not published: its position, from 0, and why. That is 'taken'
-- if the delivery is no longer the caller's, or for a job that had ended already, its state.
-- include: shared jobs sequences

local result_ttl_ms, sequence_ttl_ms, consumer = ARGV[1], ARGV[2], ARGV[3]
local headers, payloads = cmsgpack.unpack(ARGV[4]), {unpack(ARGV, 5)}

local INBOX_TTL_S, PROGRESS = 600, TAG .. ':progress'
local has_progress = redis.call('EXISTS', PROGRESS) == 1
local has_waiting = redis.call('HEXISTS', LOAD, 'waiting:rows') == 1
local refused, inboxes, jobs, spent, published = {}, {}, {}, {}, {}
local requests, bytes = 0, 0
-- The entries of streams that this call has found to be the caller's, each with its queue.
local ours = {}

local function append(lists, key, value)
  local list = lists[key] or {}
  lists[key], list[#list + 1] = list, value
end

local function finish(queue, entry, size, key, sequence)
  if redis.call('XACK', queue, GROUP, entry) == 0 then
    return false
  end
  append(spent, queue, entry)
  if size > 0 then
    requests, bytes = requests + 1, bytes + size
  end
  if has_progress then
    redis.call('HDEL', PROGRESS, 'attempts:' .. key, 'published:' .. key)
  end
  if has_waiting then
    stop_waiting(key)
  end
  if sequence ~= '' then
    local name, owner = string.match(sequence, '(%S+) (%S+)')
    advance_sequence(name, owner, sequence_ttl_ms)
  end
  published[key], ours[entry] = nil, nil
  return true
end

-- Returns the job's state if the job has ended without this response.
local function publish_to_job(key, reply, origin, state, index, payload)
  local stored = redis.pcall('HMGET', job_key(key), 'entry', 'state')
  if stored.err or is_superseded(stored[2], stored[1], origin) then
    return stored[2] == 'failed' and 'failed' or 'cancelled'
  end
  store_response(key, reply, state, index, payload, result_ttl_ms)
  if jobs[#jobs] ~= key then
    jobs[#jobs + 1] = key
  end
end

local function count_published(key)
  return published[key] or tonumber(redis.call('HGET', PROGRESS, 'published:' .. key)) or 0
end

-- A Redis that has lost a delivery makes it again, so two consumers can be sending one stream.
local function is_ours(queue, entry)
  local row = redis.pcall('XPENDING', queue, GROUP, entry, entry, 1)[1]
  return row ~= nil and row[2] == consumer
end

local function cut_off(key, id, index)
  local error = {'UNAVAILABLE', 'Redis has lost the responses from index ' .. index .. ' on'}
  return cmsgpack.pack({v = 1, key = key, id = id, index = index, final = true, error = error})
end

for i, fields in ipairs(headers) do
  local queue, entry, size, key, reply, origin, state, index, sequence, id = unpack(fields)
  local payload, owned, fresh = payloads[i], false, true
  if state ~= 'running' and index == 0 then
    owned = finish(queue, entry, size, key, sequence)
  elseif ours[entry] == queue or is_ours(queue, entry) then
    ours[entry] = queue
    local count = count_published(key)
    if state ~= 'running' then
      if count < index then
        state, index, payload = 'failed', count, cut_off(key, id, count)
      end
      owned = finish(queue, entry, size, key, sequence)
    else
      -- An earlier one is a repeat. A later one would leave a gap, so its sender must stop.
      owned, fresh = count >= index, count == index
      published[key] = fresh and count + 1 or published[key]
    end
  end

  if not owned then
    refused[#refused + 1] = {i - 1, 'taken'}
  elseif fresh and (inboxes[reply] or string.sub(reply, 1, 6) == 'inbox:') then
    append(inboxes, reply, whole(#(inboxes[reply] or {}) / 2))
    append(inboxes, reply, payload)
  elseif fresh and reply ~= '' then
    local ended = publish_to_job(key, reply, origin, state, index, payload)
    if ended then
      refused[#refused + 1] = {i - 1, ended}
    end
  end
end

-- There is no rollback, so a destination that someone broke must not stop the others.
for reply, fields in pairs(inboxes) do
  redis.pcall('XADD', TAG .. ':' .. reply, '*', unpack(fields))
  redis.call('EXPIRE', TAG .. ':' .. reply, INBOX_TTL_S)
end
for queue, entries in pairs(spent) do
  redis.call('XDEL', queue, unpack(entries))
end
for key, count in pairs(published) do
  redis.call('HSET', PROGRESS, 'published:' .. key, count)
end
announce_jobs(jobs)
add_load(-requests, -bytes)
return refused
