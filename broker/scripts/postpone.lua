#!lua flags=allow-oom
-- Moves pending requests to where they wait for their next attempt. Safe to repeat.
--
-- ARGV  for each request: a MessagePack map, and '' or the request's payload if it shares its entry
--   queue, entry, origin   where it is, and its first entry
--   key, token, job        its key, its name in notices, and '' or a job's origin (see jobs.lua)
--   home, lane             the queue to which it returns, and '' or its tenant
--   postponed, last        how often it has been postponed by now; whether its next attempt is last
--   wait_ms                how long it waits
--   share                  for a shared entry: its key, how many members it has, its bytes, and
--                          this member's position
-- include: shared jobs cohorts postponed

local now = now_ms()

-- Ends the request's delivery. Returns its fields, unless it was no longer the caller's.
local function take_out(item, payload)
  local queue, entry = item.queue, item.entry
  if item.share then
    local key, total, size, position = unpack(item.share)
    local mark, is_complete = settle_members(queue, entry, key, position, 1, total)
    if mark ~= '0' then
      return nil
    end
    add_load(1, #payload)
    if is_complete then
      drop_cohort(queue, entry, key, total, size)
    end
    return {request = payload, admitted = '1', origin = item.origin}
  end
  local found = redis.call('XRANGE', queue, entry, entry)[1]
  if redis.pcall('XACK', queue, GROUP, entry) == 1 and found then
    redis.call('XDEL', queue, entry)
    local fields = as_map(found[2])
    return {request = fields.request, admitted = fields.admitted, origin = fields.origin or entry}
  end
end

for i = 1, #ARGV, 2 do
  local item = cmsgpack.unpack(ARGV[i])
  local fields = take_out(item, ARGV[i + 1])
  if fields then
    local due = now + item.wait_ms
    if item.job ~= '' then
      local job = redis.pcall('HMGET', job_key(item.key), 'state', 'entry')
      -- The request of a job that has ended is due at once, so that a consumer clears it away.
      due = (job.err or is_superseded(job[1], job[2], item.job)) and now or due
      requeue_job(item.key, item.job)
    end
    fields.postponed, fields.last = whole(item.postponed), item.last and '1'
    local stream, home = on_side_of(item.queue, POSTPONED), on_side_of(item.queue, item.home)
    local entry = append_entry(stream, fields, 'home', home, 'lane', item.lane, 'token', item.token)
    local member = is_stored(stream) and entry .. STORED_MARK or entry
    note_move(item.token, stream, entry)
    redis.call('SADD', list_of(stream), stream)
    redis.call('ZADD', DUE, whole(due), member)
    redis.call('HSET', POSTPONED_ENTRIES, item.token, member)
    redis.call('HINCRBY', TAG .. ':statistics', 'all:postponed', 1)
  end
end
save_changes()
