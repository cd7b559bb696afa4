-- What admit.lua does for a job.
-- include: jobs

-- For this call: whether each '<set>:<tenant>' names another tenant's set; and the sets opened.
local foreign_sets, opened_sets = {}, {}

-- Why a job is not to be stored, if it is not: the digest of the one that exists, or a few words.
local function judge_job(item, has_record)
  local digest, tenant, set, state, entry
  if has_record then
    digest, tenant, set, state, entry = unpack(redis.call(
      'HMGET', job_key(item.key), 'digest', 'tenant', 'set', 'state', 'entry'))
  end
  if item.retry then
    return (state ~= 'failed' or entry ~= item.retry) and 'not failed'
  elseif digest and (tenant or nil) ~= item.tenant then
    return 'foreign job'
  elseif item.set then
    local claim = item.tenant and item.set .. ':' .. item.tenant or item.set
    if foreign_sets[claim] == nil then
      foreign_sets[claim] = is_foreign(item.set, item.tenant)
    end
    return foreign_sets[claim] and 'foreign set' or digest and set ~= item.set and 'other set' or digest
  end
  return digest
end

local function add_field(fields, name, value)
  if value then
    fields[#fields + 1], fields[#fields + 2] = name, value
  end
end

-- Those fields of a job's record that it has only if they apply. `read_job` explains `more`.
local function optional_fields(item)
  local fields = item.version and {'version', item.version} or {}
  if item.note then
    add_field(fields, 'note', item.note)
  end
  if item.tenant or item.set or item.callback then
    add_field(fields, 'more', '1')
    add_field(fields, 'tenant', item.tenant)
    add_field(fields, item.set and 'set' or 'callback', item.set or item.callback)
  end
  return fields
end

-- Clears away a failed job's run, but not its count of attempts. Returns when it was submitted.
local function reset_job(job, key)
  local submitted, attempts = redis.call('HGET', job, 'submitted'), count_attempts(key)
  delete_job(key)
  note_attempts(key, attempts)
  return submitted
end

local function store_job(job, item, queue, entry, size)
  local key, tenant, set = item.key, item.tenant, item.set
  local submitted = item.retry and reset_job(job, key) or whole(next_moment())
  -- A job with no queue cannot be withdrawn: a sequence's consumer must see that it has a gap.
  redis.call('HSET', job, 'state', 'queued', 'entry', entry, 'submitted', submitted, 'id', item.id,
    'reply', item.reply, 'digest', item.digest, 'queue', item.in_sequence and '' or queue,
    'size', whole(size), unpack(optional_fields(item)))
  append(changes_for(tenant, set).added, 'queued', submitted, ticket_of(key, submitted, tenant, set))
  if set and not item.retry and opened_sets[set] ~= (item.callback or '') then
    open_set(set, tenant, item.callback, item.keep_ms)
    opened_sets[set], foreign_sets = item.callback or '', {}
  end
  if item.timeout_ms then
    redis.call('HSET', job, 'deadline', whole(now_ms() + item.timeout_ms))
  end
  if item.timeout_ms or item.queue_timeout_ms then
    local first_ms = math.min(item.timeout_ms or math.huge, item.queue_timeout_ms or math.huge)
    redis.call('ZADD', DEADLINES, whole(now_ms() + first_ms), item.key)
  end
end
