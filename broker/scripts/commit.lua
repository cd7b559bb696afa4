#!lua flags=allow-oom
-- Publishes responses, for the deliveries that the caller still owns. A final response also
-- acknowledges and deletes its entry, so that it can be published only once. Safe to repeat.
--
-- ARGV  the retention, sequence TTL in ms, the consumer, a MessagePack array of headers, and then
--       each response. A header covers alike final responses, or consecutive ones of one stream:
--         1     the queue
--         2     the state, which is 'running' unless the responses are final
--         3, 4  the first response's index, and how many responses there are
--         5     the request's id, or '' if the index is 0
--         6     {} or a shared entry's {key, first member answered, members answered, members}
--         7     '' or the traceback of a job's failure
--         8-13  arrays with an item for each entry: its id, bytes admitted, key, reply ('' for
--               none), job_origin, and '' or '<sequence> <its next owner>'
-- Returns for each response that was not published: its position, from 0, and why. That is 'taken'
-- if the delivery is no longer the caller's, or for a job that had ended already, its state.
-- include: shared sequences cohorts

local sequence_ttl_ms, consumer = ARGV[2], ARGV[3]
local headers, FIRST_RESPONSE = cmsgpack.unpack(ARGV[4]), 5

local INBOX_TTL_S, PROGRESS = 600, TAG .. ':progress'
local has_progress = redis.call('EXISTS', PROGRESS) == 1
local has_waiting = redis.call('HEXISTS', LOAD, 'waiting:rows') == 1
local refused, inboxes, published = {}, {}, {}  -- The last two are written to Redis at the end.
-- What this call adds to the model's load.
local requests, bytes = 0, 0
-- The entries of streaming requests that this call has found to be the caller's, with their queues.
local ours = {}

local function define_jobs()
  -- include: commit_jobs
  use_retention(ARGV[1])
  return {
    publish = publish_to_job, note_failure = note_failure, has_successor = has_successor,
    save = save_changes}
end

local jobs  -- Defined for the first job.

local function use_jobs()
  jobs = jobs or define_jobs()
  return jobs
end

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

local function forget_progress(key)
  if has_progress then
    redis.call('HDEL', PROGRESS, 'attempts:' .. key, 'published:' .. key)
  end
  if has_waiting then
    stop_waiting(key)
  end
  published[key] = nil
end

-- For an entry that has been deleted: takes it off the load, and lets its sequence go on.
local function finish(entry, size, sequence)
  if size > 0 then
    requests, bytes = requests - 1, bytes - size
  end
  if sequence ~= '' then
    local name, owner = string.match(sequence, '(%S+) (%S+)')
    advance_sequence(name, owner, sequence_ttl_ms)
  end
  ours[entry] = nil
end

-- Returns why the response was not published, if it was refused.
local function publish(key, reply, job_origin, state, index, payload)
  local inbox = inboxes[reply]
  if not inbox and string.sub(reply, 1, 6) ~= 'inbox:' then
    return reply ~= '' and use_jobs().publish(key, reply, job_origin, state, index, payload)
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

-- The error response that ends a stream if some of its responses are missing.
local function lost_responses_error(key, id, index)
  local error = {'UNAVAILABLE', 'Redis has lost the responses from index ' .. index .. ' on'}
  return cmsgpack.pack({v = 1, key = key, id = id, index = index, final = true, error = error})
end

-- How many of a stream's responses have been published, or nil if it is no longer the caller's.
local function count_published(queue, entry, key)
  if is_ours(queue, entry) then
    return published[key] or tonumber(redis.call('HGET', PROGRESS, 'published:' .. key)) or 0
  end
end

local function note_refusal(at, why)
  if why then
    refused[#refused + 1] = {at - FIRST_RESPONSE, why}
  end
end

-- Publishes a run of a stream's responses, of which the first is ARGV[at].
local function publish_partial(at, header)
  local queue, _, index, responses = unpack(header, 1, 4)
  local entries, _, keys, replies, job_origins = unpack(header, 8)
  local entry, key, reply, job_origin = entries[1], keys[1], replies[1], job_origins[1]
  local count = count_published(queue, entry, key)
  for i = 0, responses - 1 do
    -- An earlier response is a repeat. A later one would leave a gap, so its sender must stop.
    if not count or index + i > count then
      note_refusal(at + i, 'taken')
    elseif index + i == count then
      local why = publish(key, reply, job_origin, 'running', count, ARGV[at + i])
      note_refusal(at + i, why)
      if not why then  -- A job that has ended may be running again, and the count is that run's.
        count = count + 1
        published[key] = count
      end
    end
  end
end

-- Publishes a header's final responses, of which the first is ARGV[at].
local function publish_final(at, header)
  local queue, state, index, _, id, share, traceback = unpack(header, 1, 7)
  local entries, sizes, keys, replies, job_origins, sequences = unpack(header, 8)
  local shared_key, first, answered, total = unpack(share)
  local is_owned, ends_entry, taken = true, true, {}
  if index > 0 then  -- The end of a stream, all of whose earlier responses must be published.
    local count = count_published(queue, entries[1], keys[1])
    is_owned = count ~= nil
    if is_owned and count < index then
      state, index, ARGV[at] = 'failed', count, lost_responses_error(keys[1], id, count)
    end
  elseif shared_key and answered < total then  -- Some members of a shared entry.
    local marks
    marks, ends_entry = settle_members(queue, entries[1], shared_key, first, answered, total)
    is_owned = marks and string.find(marks, '0')
  end
  -- A failed job keeps its request, which must be read before its entry is deleted. The '!' marks
  -- a job that came through the admit script.
  for i = 1, is_owned and state ~= 'succeeded' and #entries or 0 do
    if string.sub(job_origins[i], -1) == '!' then
      use_jobs().note_failure(queue, entries[i], sizes[i], keys[i], state, traceback)
    end
  end
  if is_owned and ends_entry then
    taken = acknowledge(queue, entries)
    if shared_key and not taken[entries[1]] then
      forget_cohort(shared_key, total, sizes[1])
    end
  end
  for i, entry in ipairs(entries) do
    local place = at + i - 1
    if not is_owned or taken[entry] then
      note_refusal(place, 'taken')
    else
      local why = publish(keys[i], replies[i], job_origins[i], state, index, ARGV[place])
      note_refusal(place, why)
      if ends_entry then
        finish(entry, sizes[i], sequences[i])
        if not (why and jobs.has_successor(keys[i], job_origins[i])) then
          forget_progress(keys[i])
        end
      end
    end
  end
end

local at = FIRST_RESPONSE
for _, header in ipairs(headers) do
  local state, responses = header[2], header[4]
  if state == 'running' then
    publish_partial(at, header)
  else
    publish_final(at, header)
  end
  at = at + responses
end

-- There is no rollback, so a destination that someone broke must not stop the others.
for reply, fields in pairs(inboxes) do
  redis.pcall('XADD', TAG .. ':' .. reply, '*', unpack(fields))
  redis.call('EXPIRE', TAG .. ':' .. reply, INBOX_TTL_S)
end
for key, count in pairs(published) do
  redis.call('HSET', PROGRESS, 'published:' .. key, count)
end
if jobs then
  jobs.save()
end
add_load(requests, bytes)
return refused
