#!lua flags=allow-oom
-- Publishes responses, for the deliveries that the caller still owns. A final response also
-- acknowledges and deletes its entry, so that it can be published only once. Safe to repeat.
--
-- ARGV  result TTL in ms, sequence TTL in ms, the consumer, a MessagePack array, and then each
--       response. The array has for each cohort: queue; state ('running' unless final); index; ''
--       or '<sequence> <its next owner>'; unless the index is 0, the request's id; if it shares
--       one entry, that entry's key, the first member answered, how many are, and how many it has;
--       and arrays of its entries, with their bytes admitted, keys, replies ('' for none) and
--       origins (jobs.lua). Each entry has one response. A stream or a sequence has one entry.
-- Returns for each response that was not published: its position, from 0, and why. That is 'taken'
-- if the delivery is no longer the caller's, or for a job that had ended already, its state.
-- include: shared jobs sequences cohorts

local result_ttl_ms, sequence_ttl_ms, consumer = ARGV[1], ARGV[2], ARGV[3]
local cohorts, FIRST_RESPONSE = cmsgpack.unpack(ARGV[4]), 5

local INBOX_TTL_S, PROGRESS = 600, TAG .. ':progress'
local has_progress = redis.call('EXISTS', PROGRESS) == 1
local has_waiting = redis.call('HEXISTS', LOAD, 'waiting:rows') == 1
local refused, inboxes, jobs, published = {}, {}, {}, {}
-- What this call adds to the model's load.
local requests, bytes = 0, 0
-- The entries of streams that this call has found to be the caller's, each with its queue.
local ours = {}

-- Acknowledges and deletes entries. Returns the set of those that were no longer the caller's.
local function acknowledge(queue, entries)
  local taken, count = {}, redis.call('XACK', queue, GROUP, unpack(entries))
  if count < #entries then
    for _, entry in ipairs(entries) do  -- Whoever takes an entry back, or answers it, deletes it.
      taken[entry] = count == 0 or not redis.call('XRANGE', queue, entry, entry)[1]
    end
  end
  if count > 0 then
    redis.call('XDEL', queue, unpack(entries))
  end
  return taken
end

local function finish(entry, size, key, sequence)
  if size > 0 then
    requests, bytes = requests - 1, bytes - size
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
end

-- Returns the job's state if the job has ended without this response.
local function publish_to_job(key, reply, origin, state, index, payload)
  local stored = redis.pcall('HMGET', job_key(key), 'entry', 'state')
  if stored.err or is_superseded(stored[2], stored[1], origin) then
    return stored[2] == 'failed' and 'failed' or 'cancelled'
  end
  if store_response(key, reply, state, index, payload, result_ttl_ms) then
    requests, bytes = requests + 1, bytes + #payload
  end
  if jobs[#jobs] ~= key then
    jobs[#jobs + 1] = key
  end
end

-- Returns why the response was not published, if it was refused.
local function publish(key, reply, origin, state, index, payload)
  local inbox = inboxes[reply]
  if not inbox and string.sub(reply, 1, 6) ~= 'inbox:' then
    return reply ~= '' and publish_to_job(key, reply, origin, state, index, payload)
  elseif not inbox then
    inbox = {}
    inboxes[reply] = inbox
  end
  local size = #inbox
  inbox[size + 1], inbox[size + 2] = whole(size / 2), payload
end

-- A Redis that has lost a delivery makes it again, so two consumers can be sending one stream.
local function is_ours(queue, entry)
  if ours[entry] ~= queue then
    local row = redis.pcall('XPENDING', queue, GROUP, entry, entry, 1)[1]
    ours[entry] = row ~= nil and row[2] == consumer and queue or nil
  end
  return ours[entry] == queue
end

local function cut_off(key, id, index)
  local error = {'UNAVAILABLE', 'Redis has lost the responses from index ' .. index .. ' on'}
  return cmsgpack.pack({v = 1, key = key, id = id, index = index, final = true, error = error})
end

local at = FIRST_RESPONSE
for _, cohort in ipairs(cohorts) do
  local queue, state, index, sequence, id, share = unpack(cohort, 1, 6)
  local entries, sizes, keys, replies, origins = unpack(cohort, 7)
  local is_stream, is_final = state == 'running' or index > 0, state ~= 'running'
  local taken, is_repeat = {}, false
  if is_stream and not is_ours(queue, entries[1]) then
    taken[entries[1]] = true
  elseif is_stream then
    local key = keys[1]
    local count = published[key] or tonumber(redis.call('HGET', PROGRESS, 'published:' .. key)) or 0
    if is_final and count < index then
      state, index, ARGV[at] = 'failed', count, cut_off(key, id, count)
    elseif not is_final then
      -- An earlier response is a repeat. A later one would leave a gap, so its sender must stop.
      is_repeat, taken[entries[1]] = index < count, index > count
      published[key] = index == count and count + 1 or published[key]
    end
  end
  local shared_key, first, answered, total = unpack(share)
  if shared_key and answered < total then
    local marks
    marks, is_final = settle_members(queue, entries[1], shared_key, first, answered, total)
    taken[entries[1]] = not (marks and string.find(marks, '0'))
  end
  if is_final and not taken[entries[1]] then
    taken = acknowledge(queue, entries)
    if shared_key and not taken[entries[1]] then
      forget_cohort(shared_key, total, sizes[1])
    end
  end

  for i, entry in ipairs(entries) do
    local refusal = taken[entry] and 'taken'
    if is_final and not refusal then
      finish(entry, sizes[i], keys[i], sequence)
    end
    if not (refusal or is_repeat) then
      refusal = publish(keys[i], replies[i], origins[i], state, index, ARGV[at])
    end
    if refusal then
      refused[#refused + 1] = {at - FIRST_RESPONSE, refusal}
    end
    at = at + 1
  end
end

-- There is no rollback, so a destination that someone broke must not stop the others.
for reply, fields in pairs(inboxes) do
  redis.pcall('XADD', TAG .. ':' .. reply, '*', unpack(fields))
  redis.call('EXPIRE', TAG .. ':' .. reply, INBOX_TTL_S)
end
for key, count in pairs(published) do
  redis.call('HSET', PROGRESS, 'published:' .. key, count)
end
announce_jobs(jobs)
add_load(requests, bytes)
return refused
