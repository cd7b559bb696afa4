#!lua flags=allow-oom
-- Gives members of a cohort that shares one entry an entry each. Safe to repeat.
-- include: shared cohorts

local source, target = KEYS[1], KEYS[2]
local entry, key, origin = ARGV[1], ARGV[2], ARGV[3]
local total, size, first = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
-- Whether the new entries are marked as retried: '' if not; 'again' if this call is what retries
-- them; 'retried' if the shared entry had that mark already.
local retry_mark = ARGV[7]
local retried = retry_mark ~= '' and '1' or nil
local requests = {unpack(ARGV, 8)}  -- Those of the members from `first` on.

local marks, is_complete = settle_members(source, entry, key, first, #requests, total)
local moved = 0
for i, request in ipairs(marks and requests or {}) do
  if string.sub(marks, i, i) == '0' then
    append_entry(target, {request = request, admitted = '1', origin = origin, retried = retried})
    redis.call('SADD', QUEUES, target)
    add_load(1, #request)
    moved = moved + 1
  end
end
if retried and moved > 0 then  -- An entry that was taken back has been counted as one retry.
  redis.call(
    'HINCRBY', TAG .. ':statistics', 'all:retries', retry_mark == 'again' and moved or moved - 1)
end
if is_complete then
  drop_cohort(source, entry, key, total, size)
end
