#!lua flags=allow-oom
-- Publishes model configurations, all at once, so that nobody sees half of an ensemble. Orders to
-- load or unload models are published by this script too, into a hash of their own.
--
-- Returns the name and the former record of each that it has replaced.

local records, changes = KEYS[1], KEYS[2]
local replaces = ARGV[1] == '1'  -- Or else it only fills gaps. Pairs of a name and a record follow.

local changed, replaced = false, {}
for i = 2, #ARGV, 2 do
  local name, record = ARGV[i], ARGV[i + 1]
  local stored = redis.call('HGET', records, name)
  if not stored or (replaces and stored ~= record) then
    redis.call('HSET', records, name, record)
    changed = true
    if stored then
      replaced[#replaced + 1], replaced[#replaced + 2] = name, stored
    end
  end
end
if changed then
  redis.call('XADD', changes, 'MAXLEN', 1, '*', 'changed', 1)
end
return replaced
