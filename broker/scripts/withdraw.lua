#!lua flags=allow-oom
-- Withdraws requests that are not jobs.
--
-- Returns for each: 1 if it was withdrawn; 0 if it is `only_if_waiting` and no longer waits.
-- include: shared

local verdicts = {}
for i = 1, #ARGV, 6 do
  -- The queue is '' if the entry must stay. `counter` is the statistic that counts the failure.
  local key, queue, entry, size, only_if_waiting, counter = unpack(ARGV, i, i + 5)
  local is_withdrawn = only_if_waiting == '0' or stop_waiting(key)
  if is_withdrawn then
    withdraw(key, key, queue, entry, size, counter)
  end
  verdicts[#verdicts + 1] = is_withdrawn and 1 or 0
end
return verdicts
