#!lua flags=allow-oom
-- Looks through some of the retry queue for an entry that was moved there. The others are calls
-- from models, which enter it directly.
--
-- ARGV  the id after which to search, and that of the moved entry last found; at first both '0-0'
-- Returns 1 if there is such an entry or more to look at, or else 0; and the next call's ARGV.
-- include: shared

local retries, passed, moved = KEYS[1], ARGV[1], ARGV[2]
local MOST_ENTRIES = 64

if is_pending(retries, moved) then  -- Unlike XRANGE, this does not copy the request.
  return {1, passed, moved}
end
for _ = 1, MOST_ENTRIES do
  local found = redis.call('XRANGE', retries, '(' .. passed, '+', 'COUNT', 1)[1]
  if not found then
    return {0, passed, moved}
  elseif as_map(found[2]).origin then
    return {1, passed, found[1]}
  end
  passed = found[1]
end
return {1, passed, moved}
