#!lua
-- Appends requests to their queues, in order, until a limit is reached.
-- This script lacks allow-oom: a full Redis refuses new work, and still drains the old.
--
-- After the arguments that are named below come three for each request: its queue; its payload, or
-- the payload's size if all have been appended ahead; and '' or a MessagePack map of what applies:
--   a job       key, id, reply, digest, note, version, timeout_ms, queue_timeout_ms, tenant,
--               callback, set, keep_ms; and to run a failed one again, retry, which is its entry
--   a cohort    members, which is how many share the entry
--   a policy    key, level, rows, max_size, max_rows
--   a tenant    lane, which is its name if it takes turns; if it has a limit, limited (its name)
--               and max_queued
--   a sequence  in_sequence; and if the model is known to be stateful, sequence, and for its
--               first request, the queue of starts; lost, if an earlier request of it is missing;
--               and for an ensemble's step, owned_us (see sequences.lua)
-- Returns a verdict for each:
--   an id       it was admitted as this entry
--   0           the queue is full
--   -1          a policy's limit is reached
--   -2          its payload is '', which stands for one over the server's proto-max-bulk-len
--   -3          its tenant's limit is reached
--   {digest}    of the job that exists; or {why} a job is refused (see admit_jobs.lua)
--   {owned_us}  to send again with, for a step that is in doubt
-- Or admits nothing, and returns one number: the sender's last call if Redis has lost later ones,
-- or -1 if it has lost the inbox.
-- include: shared tenant_limits sequences waiting ahead

local max_requests, max_bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
-- The sender ('' for none), this call's number, and the last that succeeded: see admit_log.py.
local sender, call, confirmed = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local ttl_s, inbox_action = ARGV[6], ARGV[7]  -- The action is 'open', 'check' or ''.
local FIRST_REQUEST = 8

local NONE, INTAKE = {}, TAG .. ':queue'
local ahead = tonumber(ARGV[FIRST_REQUEST + 1]) and entries_ahead(FIRST_REQUEST) or NONE

-- Deletes whatever was appended ahead and has not been admitted.
local function delete_unadmitted(reply)
  for i, entry in pairs(ahead) do
    redis.call('XDEL', ARGV[i], entry)
  end
  return reply
end

local SENDER, INBOX = sender ~= '' and TAG .. ':sender:' .. sender, TAG .. ':inbox:' .. sender
if SENDER then
  -- The latest call's number, as an 8-byte double, and then its verdicts.
  local marker = redis.call('GET', SENDER)
  local last = marker and struct.unpack('d', marker) or 0
  if last >= call then  -- A repeat; or if it is older still, a straggler that nobody waits for.
    redis.call('EXPIRE', SENDER, ttl_s)
    return delete_unadmitted(cmsgpack.unpack(string.sub(marker, 9)))
  elseif last < confirmed then
    return delete_unadmitted(last)
  end
  -- Nobody reads in this group. It marks the inbox: one that a commit has made anew lacks it.
  if inbox_action == 'open' then
    redis.pcall('XGROUP', 'CREATE', INBOX, 'mark', '$', 'MKSTREAM')
  elseif inbox_action == 'check' and redis.pcall('XGROUP', 'SETID', INBOX, 'mark', '$').err then
    return delete_unadmitted(-1)
  end
  if inbox_action ~= '' then
    redis.call('EXPIRE', INBOX, ttl_s)
  end
end

local held = redis.call('HMGET', LOAD, 'requests', 'bytes')
local requests, bytes = tonumber(held[1]) or 0, tonumber(held[2]) or 0
local verdicts, used_queues, full = {}, {}, false

-- By level and as 'rows': how much waited before this call, and how much this call has added.
local waited, added = {}, {}

local function waiting(name)
  waited[name] = waited[name] or count_waiting(name)
  return waited[name] + (added[name] or 0)
end

local function exceeds_policy(item)
  return item.max_size > 0 and waiting(whole(item.level)) >= item.max_size
    or item.max_rows > 0 and waiting('rows') + item.rows > item.max_rows
end

local jobs, lanes  -- Each is defined for the first request that needs it.

local function define_jobs()
  -- include: admit_jobs
  return {key = job_key, judge = judge_job, store = store_job, save = save_changes}
end

local function define_lanes()
  -- include: lanes
  return {enter = enter_lane, save = save_lanes}
end

local function admit(i)
  local queue, payload, extras, entry = ARGV[i], ARGV[i + 1], ARGV[i + 2], ahead[i]
  if payload == '' then
    return -2
  end
  local item = extras == '' and NONE or cmsgpack.unpack(extras)
  local size = entry and tonumber(payload) or #payload
  jobs, lanes = jobs or item.digest and define_jobs(), lanes or item.lane and define_lanes()
  local job = item.digest and jobs.key(item.key)
  local has_record = job and redis.call('EXISTS', job) == 1
  local objection = job and jobs.judge(item, has_record)
  if objection then
    return {objection}
  end
  local checked_us = item.owned_us and time_if_in_doubt(item.sequence, item.owned_us)
  if checked_us then
    return {checked_us}
  end
  full = full or requests >= max_requests or bytes + size > max_bytes
  if full then
    return 0
  elseif item.level and exceeds_policy(item) then
    return -1
  elseif item.limited and is_tenant_full(item) then
    return -3
  end

  if item.starts then
    note_start(item.sequence)
  end
  if entry then
    ahead[i] = nil
  -- While the intake holds anything, it may hold an earlier request of this sequence.
  elseif item.sequence and redis.call('XLEN', INTAKE) == 0 then
    entry = enter_sequence({
      request = payload, admitted = '1', sequence = item.sequence, starts = item.starts,
      lost = item.lost})
  elseif item.lost then
    entry = append_entry(queue, {request = payload, admitted = '1', lost = item.lost})
  else
    entry = redis.call('XADD', queue, '*', 'request', payload, 'admitted', '1')
  end
  requests, bytes, used_queues[queue] = requests + 1, bytes + size, true
  if item.members then
    redis.call('HINCRBY', LOAD, 'sharing', whole(item.members - 1))
  end
  if item.level then
    local level = whole(item.level)
    redis.call('HSET', LOAD, 'request:' .. item.key, level .. ' ' .. whole(item.rows))
    added[level], added.rows = (added[level] or 0) + 1, (added.rows or 0) + item.rows
  end
  if item.limited then
    count_for_tenant(item)
  end
  if item.lane then
    lanes.enter(queue, entry, item.lane)
  end
  if has_record and not item.retry then  -- The record is from a job sent with a plain XADD.
    redis.call('DEL', job)
  end
  if job then
    jobs.store(job, item, queue, entry, size)
  end
  return entry
end

for i = FIRST_REQUEST, #ARGV, 3 do
  verdicts[#verdicts + 1] = admit(i)
end
for name, count in pairs(added) do
  redis.call('HINCRBY', LOAD, 'waiting:' .. name, whole(count))
end
if jobs then
  jobs.save()
end
if lanes then
  lanes.save()
end
if next(used_queues) then
  redis.call('HSET', LOAD, 'requests', whole(requests), 'bytes', whole(bytes))
  for queue in pairs(used_queues) do
    redis.call('SADD', list_of(queue), queue)
  end
end
if SENDER then
  redis.call('SET', SENDER, struct.pack('d', call) .. cmsgpack.pack(verdicts), 'EX', ttl_s)
end
return delete_unadmitted(verdicts)
