#!lua flags=allow-oom
-- Reads a page of tickets, in the order of submission, from the indexes of one state or of all.
--
-- Returns the tickets; or 0 if the indexes are still being repaired (see catch_up.lua), and the
-- script must be called again.
-- include: shared catch_up

use_retention(ARGV[1])
local state, tenant, set = ARGV[2], ARGV[3] ~= '' and ARGV[3], ARGV[4] ~= '' and ARGV[4]
local after, most, newest_first = ARGV[5], tonumber(ARGV[6]), ARGV[7] == '1'

local is_behind = after == '' and catch_up(set, SHORT_LOOK)
save_changes()
if is_behind then
  return 0
elseif set and tenant and is_foreign(set, tenant) then
  return {}
end

local start, stop, direction = '-inf', '+inf', {}
if newest_first then
  start, stop, direction = stop, start, {'REV'}
end
local tickets, ranks = {}, {}
for _, each in ipairs(state == '' and STATES or {state}) do
  local found = redis.call('ZRANGE', index_key(each, tenant, set), after == '' and start or '(' .. after,
    stop, 'BYSCORE', 'LIMIT', 0, most, unpack(direction))
  for _, ticket in ipairs(found) do
    tickets[#tickets + 1] = ticket
    ranks[ticket] = select(2, read_ticket(ticket)) * (newest_first and -1 or 1)
  end
end
table.sort(tickets, function(a, b) return ranks[a] < ranks[b] end)
return {unpack(tickets, 1, math.min(most, #tickets))}
