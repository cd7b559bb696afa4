-- The files and batches of the OpenAI API. Each has a hash, and is in two indexes: that of its
-- tenant, and that of all. Ids rise with time, so an index is in the order of its members' text.
-- A file's bytes are in a second hash, and callers see the file only while it has `expires_at`.

-- The unfinished batches, by when their leases lapse; and the model of each that has been validated.
local RUNNING, MODELS = TAG .. ':running', TAG .. ':running:models'
-- Longer than any file or batch lasts.
local INDEX_TTL_S = 32 * 24 * 3600

local function now_s()
  return math.floor(now_ms() / 1000)
end

-- `kind` is 'file' or 'batch'.
local function record_key(kind, id)
  return TAG .. ':' .. kind .. ':' .. id
end

local function data_key(id)
  return record_key('file', id) .. ':data'
end

local function indexes(kind, tenant)
  local all = TAG .. ':index:' .. kind
  return all .. ':' .. tenant, all
end

local function add_to_indexes(kind, id, tenant)
  for _, index in ipairs({indexes(kind, tenant)}) do
    redis.call('ZADD', index, 0, id)
    redis.call('EXPIRE', index, INDEX_TTL_S)
  end
end

-- How many files or batches a tenant has, and their bytes. Removes from the indexes those that have
-- expired or been deleted.
local function measure(kind, tenant)
  local own, all = indexes(kind, tenant)
  local count, bytes = 0, 0
  for _, id in ipairs(redis.call('ZRANGE', own, 0, -1)) do
    local exists, size = unpack(redis.call('HMGET', record_key(kind, id), 'tenant', 'bytes'))
    if exists then
      count, bytes = count + 1, bytes + (size or 0)
    else
      redis.call('ZREM', own, id)
      redis.call('ZREM', all, id)
    end
  end
  return count, bytes
end

local function keep_file(id, seconds)
  redis.call('EXPIRE', record_key('file', id), whole(seconds))
  redis.call('EXPIRE', data_key(id), whole(seconds))
end

local function publish_file(id, seconds)
  local now = now_s()
  redis.call('HSET', record_key('file', id),
    'created_at', whole(now), 'expires_at', whole(now + seconds))
  add_to_indexes('file', id, redis.call('HGET', record_key('file', id), 'tenant'))
  keep_file(id, seconds)
end

-- A file that has been deleted, or has expired, lasts as long as a batch reads it.
local function drop_unless_read(id)
  local readers, expires_at = unpack(
    redis.call('HMGET', record_key('file', id), 'readers', 'expires_at'))
  if tonumber(readers or 0) > 0 then
    return
  elseif expires_at and expires_at - now_s() > 0 then
    keep_file(id, expires_at - now_s())
  else
    redis.call('UNLINK', record_key('file', id), data_key(id))
  end
end

-- A model's unfinished batches, in the order of their turns.
local function turns_key(model)
  return TAG .. ':turns:' .. model
end

local function stop_running(id)
  local model = redis.call('HGET', MODELS, id)
  if model then
    redis.call('ZREM', turns_key(model), id)
    redis.call('HDEL', MODELS, id)
  end
  redis.call('ZREM', RUNNING, id)
end

-- Whether the batch is unfinished, and this runner's.
local function is_runner(id, runner)
  return redis.call('HGET', record_key('batch', id), 'runner') == runner
end
