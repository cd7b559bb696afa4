#!lua flags=allow-oom
-- Reads queues in their order of priority. What one gives is deducted from those after it.
--
-- KEYS  the queues
-- ARGV  consumer, then for each queue, how many entries may have been taken once it is read
-- Returns what XREADGROUP would.
-- include: shared

local found, taken = {}, 0
for i, queue in ipairs(KEYS) do
  local count = ARGV[i + 1] - taken
  local reply = count > 0 and redis.call(
    'XREADGROUP', 'GROUP', GROUP, ARGV[1], 'COUNT', count, 'STREAMS', queue, '>')
  if reply then
    found[#found + 1], taken = reply[1], taken + #reply[1][2]
  end
end
return found
