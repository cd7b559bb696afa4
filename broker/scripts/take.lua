#!lua flags=allow-oom
-- Reads queues in their order of priority. The entries taken from a queue count against the
-- allowances of those after it, except that of its own twin, which comes next and would starve.
--
-- Returns what XREADGROUP would.
-- include: shared

local queues, consumer = KEYS, ARGV[1]
local allowances = {unpack(ARGV, 2)}  -- How many may have been taken once each queue is read.

local found, taken, deducted = {}, 0, 0
for i, queue in ipairs(queues) do
  deducted = is_stored(queue) and deducted or taken
  local count = allowances[i] - deducted
  local reply = count > 0 and redis.call(
    'XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', count, 'STREAMS', queue, '>')
  if reply then
    found[#found + 1], taken = reply[1], taken + #reply[1][2]
  end
end
return found
