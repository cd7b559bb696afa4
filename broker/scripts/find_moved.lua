#!lua flags=allow-oom
-- Looks through some of the retry queue for an entry that was moved there. The others are calls
-- from models, which enter it directly.
--
-- ARGV  the entry after which to look
-- Returns 1 if it has found one or has more to look at, or else 0; and the last call that it passed.
-- include: shared

local passed, MOST_ENTRIES = ARGV[1], 64

for _ = 1, MOST_ENTRIES do
  local found = redis.call('XRANGE', KEYS[1], '(' .. passed, '+', 'COUNT', 1)[1]
  if not found then
    return {0, passed}
  elseif as_map(found[2]).origin then
    break
  end
  passed = found[1]
end
return {1, passed}
