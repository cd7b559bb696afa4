#!lua flags=allow-oom
-- Renews a member's lease, and removes the members whose leases have lapsed.
--
-- Returns the id of the latest change, which serves as the registry's revision.
-- include: shared

local members, leases, changes = KEYS[1], KEYS[2], KEYS[3]
local id, record, lease_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])  -- With 0 ms, the member leaves.

local now = now_ms()
local changed = redis.call('HGET', members, id) ~= record
if changed then
  redis.call('HSET', members, id, record)
end
-- A member that renews late may have been waiting out an outage of Redis, as were the others. So
-- it removes only the leases that had lapsed by half-way through its own previous one. The rest
-- get until the next renewal.
local due = tonumber(redis.call('ZSCORE', leases, id))
local lapsed_by = due and lease_ms > 0 and math.min(now, due - math.floor(lease_ms / 2)) or now
redis.call('ZADD', leases, whole(now + lease_ms), id)

for _, lapsed in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', whole(lapsed_by))) do
  redis.call('ZREM', leases, lapsed)
  redis.call('HDEL', members, lapsed)
  changed = true
end
if changed or redis.call('EXISTS', changes) == 0 then
  redis.call('XADD', changes, 'MAXLEN', 1, '*', 'changed', 1)
end
return redis.call('XREVRANGE', changes, '+', '-', 'COUNT', 1)[1][1]
