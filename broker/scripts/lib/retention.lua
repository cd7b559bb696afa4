-- How long finished jobs stay. A failed one is kept with its inputs, within a limit of bytes.
-- include: job_indexes

-- Copying a larger request through Lua would hold Redis up. retention.py has the same limit.
local MAX_KEPT_REQUEST_BYTES = 4 * 2 ^ 20
-- About what Redis needs for a job's other fields and its tickets.
local RECORD_BYTES = 1024
local SHARE_OF_MAXMEMORY = 1 / 4
local MOST_EVICTIONS = 256

local result_ttl_ms, set_ttl_ms, failed_ttl_ms, failed_max_bytes, is_assumed
local has_kept_more = false

-- A script that may end jobs calls this first, with the argument that retention.py makes.
local function use_retention(text)
  result_ttl_ms, set_ttl_ms, failed_ttl_ms, failed_max_bytes =
    string.match(text, '(%d+) (%d+) (%d+) (%d+)')
  is_assumed = string.find(text, 'assumed') ~= nil
end

local function kept_ticket(ticket, bytes)
  return ticket .. ':' .. bytes
end

-- Removes a ticket from the indexes of these states, and from its job set's results.
local function unfile(ticket, states)
  local _, _, tenant, set = read_ticket(ticket)
  local found = changes_for(tenant, set)
  append(found.removed, states, ticket)
  if set then
    append(found.results, 'ZREM', ticket)
  end
end

-- Deletes a job whose set's results have expired. The set goes on counting it.
local function expire_from_set(ticket, state)
  local key, _, _, set = read_ticket(ticket)
  redis.call('DEL', job_key(key))
  redis.call('HINCRBY', set_key(set), 'expired:' .. state, 1)
  unfile(ticket, FINISHED)
end

local function stop_keeping(member)
  if redis.call('ZREM', KEPT, member) == 1 then
    redis.call('HINCRBY', KEPT_BYTES, 'total', '-' .. string.match(member, '%d+$'))
    if redis.call('EXISTS', KEPT) == 0 then
      redis.call('DEL', KEPT_BYTES)
    end
  end
end

-- The request in a queue's entry, unless that is gone or too large to keep.
local function request_to_keep(queue, entry, size)
  local fits = queue ~= '' and tonumber(size) <= math.min(MAX_KEPT_REQUEST_BYTES, failed_max_bytes)
  local found = fits and redis.pcall('XRANGE', queue, entry, entry)[1]
  return found and as_map(found[2]).request
end

-- Keeps a failed job for failed_ttl_seconds. False if it alone would exceed the limit.
local function keep_failure(key, ticket, set, request, traceback, response_bytes)
  local job, bytes = job_key(key), RECORD_BYTES + response_bytes + #(request or '') + #traceback
  if bytes > tonumber(failed_max_bytes) then
    return false
  end
  redis.call('HSET', job, 'kept', whole(bytes), 'traceback', traceback)
  if request then
    redis.call('HSET', job, 'request', request)
  end
  if not set then
    redis.call('PEXPIRE', job, failed_ttl_ms)
  end
  redis.call('ZADD', KEPT, whole(now_ms() + failed_ttl_ms), kept_ticket(ticket, whole(bytes)))
  redis.call('HINCRBY', KEPT_BYTES, 'total', whole(bytes))
  -- A caller with no configuration has only the default limit, which must not replace the model's.
  if not (is_assumed and redis.call('HEXISTS', KEPT_BYTES, 'limit') == 1) then
    redis.call('HSET', KEPT_BYTES, 'limit', failed_max_bytes)
  end
  has_kept_more = true
  return true
end

-- For a job that passed its deadline after its entry had moved, so that its request was not found.
local function keep_late_request(job, request)
  local record = job_key(job.key)
  local kept = redis.call('HEXISTS', record, 'request') == 0 and redis.call('HGET', record, 'kept')
  if kept and kept + #request <= tonumber(failed_max_bytes) then
    local ticket = ticket_of(job.key, job.submitted, job.tenant, job.set)
    stop_keeping(kept_ticket(ticket, kept))
    keep_failure(job.key, ticket, job.set, request, '', kept - RECORD_BYTES)
    -- The ticket is there already, but adding it renews the expiry of its indexes.
    append(changes_for(job.tenant, job.set).added, 'failed', job.submitted, ticket)
  end
end

-- A kept job loses its inputs, and lasts only as long as one that has succeeded would.
local function drop_kept_inputs(member)
  local ticket = string.match(member, '^(.*):')
  local key, submitted, tenant, set = read_ticket(ticket)
  local job = job_key(key)
  local stored, finished = unpack(redis.pcall('HMGET', job, 'submitted', 'finished'))
  stop_keeping(member)
  if stored ~= submitted then
    return unfile(ticket, FINISHED)
  end
  redis.call('HDEL', job, 'kept', 'request', 'traceback')
  if not set then
    local expires_ms = math.floor(finished / 1000) + result_ttl_ms
    redis.call('PEXPIRE', job, whole(expires_ms - now_ms()), 'LT')
    redis.call('ZADD', EXPIRIES, whole(expires_ms), ticket)
    -- The ticket is there already, but adding it renews the expiry of its indexes.
    append(changes_for(tenant).added, 'failed', submitted, ticket)
  elseif tonumber(finished) <= (tonumber(redis.call('HGET', set_key(set), 'swept')) or 0) then
    expire_from_set(ticket, 'failed')
  end
end

-- A full Redis refuses new work, so whatever the limit, kept jobs may take only a share of it.
local function heed_maxmemory(read_maxmemory)
  local maxmemory = redis.call('EXISTS', KEPT_BYTES) == 1 and read_maxmemory()
  if maxmemory then
    redis.call('HSET', KEPT_BYTES, 'share', whole(maxmemory * SHARE_OF_MAXMEMORY))
  end
end

local function keeps_too_much()
  local total, limit, share = unpack(redis.call('HMGET', KEPT_BYTES, 'total', 'limit', 'share'))
  share = share ~= '0' and share or math.huge
  return total and tonumber(total) > math.min(limit, share)
end

-- Drops the inputs of the oldest kept failures, while they are past their time or over the limit of
-- bytes. Returns whether more may have to go.
local function evict_failures()
  for _ = 1, MOST_EVICTIONS do
    local member, due_ms = unpack(redis.call('ZRANGE', KEPT, 0, 0, 'WITHSCORES'))
    if not member or tonumber(due_ms) >= now_ms() and not keeps_too_much() then
      return false
    end
    drop_kept_inputs(member)
  end
  return true
end
