#!lua flags=allow-oom
-- Moves some of the postponed requests that are due back to their queues. Any role may call it.
--
-- Returns the ms until the next is due, which is 0 or less if one is already; or nil if none waits.
-- include: shared lanes postponed

local now, bytes_left = now_ms(), 8 * 2 ^ 20
local streams = {[''] = POSTPONED, [STORED_MARK] = on_side_of(STORED, POSTPONED)}
for _, member in ipairs(redis.call('ZRANGEBYSCORE', DUE, '-inf', whole(now), 'LIMIT', 0, 256)) do
  local entry, mark = string.match(member, '^(%d+%-%d+)(.*)')
  local found = redis.call('XRANGE', streams[mark], entry, entry)[1]
  if found then
    local fields = as_map(found[2])
    local returned = append_entry(fields.home, fields)
    note_move(fields.token, fields.home, returned)
    if fields.lane ~= '' then
      enter_lane(fields.home, returned, fields.lane)
    end
    redis.call('SADD', list_of(fields.home), fields.home)
    redis.call('XDEL', streams[mark], entry)
    redis.call('HDEL', POSTPONED_ENTRIES, fields.token)
    bytes_left = bytes_left - #fields.request
  end
  redis.call('ZREM', DUE, member)
  if bytes_left < 0 then
    break
  end
end
save_lanes()

local first = redis.call('ZRANGE', DUE, 0, 0, 'WITHSCORES')[2]
if first then
  return first - now
end
redis.call('DEL', POSTPONED_ENTRIES)
for _, stream in pairs(streams) do
  if redis.call('XLEN', stream) == 0 then
    redis.call('DEL', stream)
    redis.call('SREM', list_of(stream), stream)
  end
end
