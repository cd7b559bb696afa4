#!lua flags=allow-oom
-- Withdraws requests that are not jobs.
--
-- Returns for each: 0 if it was to go only while it waited, and it has started; or else 1.
-- include: shared

local verdicts = {}
for i = 1, #ARGV, 6 do
  -- The queue is '' if the entry must stay. The counter is that of the request's failure.
  local key, queue, entry, size, only_if_waiting, counter = unpack(ARGV, i, i + 5)
  local goes = only_if_waiting == '0' or stop_waiting(key)
  if goes then
    withdraw(key, key, queue, entry, size, counter)
  end
  verdicts[#verdicts + 1] = goes and 1 or 0
end
return verdicts
