#!lua flags=allow-oom
-- Finds the objects of a payload store that nothing needs any more.
--
-- TAG:objects has each object's id, scored by when to look at it next. TAG:objects:about has a
-- MessagePack map for each:
--   store, job  its store's URL, and its job's key
--   use         'input', or else the reply that its response goes to
--   born        the millisecond at which it was recorded
--   last        once its job has ended, the last entry of the reply's stream that can refer to it
--   idle        nothing needed it at the latest look
--   doomed      nothing needed it at two looks in a row, so it has been offered for deletion
-- TAG:objects:letters has the dead letter of each input that is in one.
--
-- ARGV  how many objects to look at; then the ids of those that the caller has deleted
-- Returns how many it has looked at, and the id and the store of each that is to be deleted.
-- One that the caller does not report as deleted is offered again.
-- include: shared

local OBJECTS, ABOUT, LETTERS = TAG .. ':objects', TAG .. ':objects:about', TAG .. ':objects:letters'
-- The bounds of the pause between looks at a needed object; and the time allowed for a deletion.
local SOONEST_MS, LATEST_MS, DELETION_MS = 1000, 600000, 5000
-- How far Redis's clock may go back, in a failover between a response's object and its entry.
local SKEW_MS = 5000
-- How long an object stays idle before it goes, since a failover may undo its job's ending.
local IDLE_MS = 5000
local now = now_ms()

local function forget(id)
  redis.call('ZREM', OBJECTS, id)
  redis.call('HDEL', ABOUT, id)
  redis.call('HDEL', LETTERS, id)
end

local function mark(id, about, field, value)
  about[field] = value
  redis.call('HSET', ABOUT, id, cmsgpack.pack(about))
end

local function has_entries(stream, first, last)
  return redis.pcall('XRANGE', stream, first, last, 'COUNT', 1)[1] ~= nil
end

local function is_needed(id, about)
  local job = TAG .. ':job:' .. about.job
  local state = redis.pcall('HGET', job, 'state')
  if state == 'queued' or state == 'running' then
    return true
  elseif about.use == 'job' then
    return type(state) == 'string'
  elseif about.use == 'input' then
    -- A failed job that has no request to retry may yet get it: see `keep_late_request`.
    local letter = redis.call('HGET', LETTERS, id)
    return state == 'failed' or letter and has_entries(TAG .. ':dead', letter, letter)
  end
  -- The job has ended, so its response is among the entries that the stream has had by now.
  local stream = TAG .. ':' .. about.use
  if not about.last then
    local newest = redis.pcall('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
    mark(id, about, 'last', newest and newest[1] or '0')
  end
  return has_entries(stream, whole(about.born - SKEW_MS), about.last)
end

for at = 2, #ARGV do
  local record = redis.call('HGET', ABOUT, ARGV[at])
  if record and cmsgpack.unpack(record).doomed then  -- Or else its writer has come back for it.
    forget(ARGV[at])
  end
end

local due, doomed = redis.call('ZRANGEBYSCORE', OBJECTS, '-inf', whole(now), 'LIMIT', 0, ARGV[1]), {}
for _, id in ipairs(due) do
  local record = redis.call('HGET', ABOUT, id)
  local about = record and cmsgpack.unpack(record)
  if not about then
    forget(id)
  elseif not about.doomed and is_needed(id, about) then
    -- The longer an object has been needed, the less often it is looked at.
    local pause_ms = math.min(math.max((now - about.born) / 4, SOONEST_MS), LATEST_MS)
    redis.call('ZADD', OBJECTS, whole(now + pause_ms), id)
    if about.idle then
      mark(id, about, 'idle', nil)
    end
  elseif not about.idle then
    mark(id, about, 'idle', true)
    redis.call('ZADD', OBJECTS, whole(now + IDLE_MS), id)
  else
    mark(id, about, 'doomed', true)
    redis.call('ZADD', OBJECTS, whole(now + DELETION_MS), id)
    doomed[#doomed + 1] = {id, about.store}
  end
end
return {#due, doomed}
