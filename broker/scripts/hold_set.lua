#!lua flags=allow-oom
-- Keeps a job set from ending while a submitter adds to it, or lets it go. Safe to repeat.
--
-- Returns 0 if the set is another tenant's.
-- include: shared jobs

use_retention(ARGV[1])
local name, holder, lasts_ms = ARGV[2], ARGV[3], tonumber(ARGV[4])  -- 0 ms lets go.
-- A MessagePack map of the tenant, callback and keep_ms of a submitter; or '' to leave the set as it is.
local set_fields = ARGV[5] ~= '' and cmsgpack.unpack(ARGV[5])

if set_fields and is_foreign(name, set_fields.tenant) then
  return 0
elseif set_fields then
  open_set(name, set_fields.tenant, set_fields.callback, set_fields.keep_ms)
end
local holds = set_key(name) .. ':holds'
if lasts_ms == 0 then
  redis.call('ZREM', holds, holder)
elseif redis.call('EXISTS', set_key(name)) == 1 then
  redis.call('ZADD', holds, whole(now_ms() + lasts_ms), holder)
end
changed_sets[name] = true
save_changes()
return 1
