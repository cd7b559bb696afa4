#!lua flags=allow-oom
-- Withdraws requests that are not jobs.
--
-- ARGV  for each: request key, queue ('' if the entry must stay), entry, bytes admitted,
--       1 to withdraw it only if it has not started, the counter of its failure
-- Returns for each: 1 if it was withdrawn.
-- include: shared

local verdicts = {}
for i = 1, #ARGV, 6 do
  local key = ARGV[i]
  local goes = ARGV[i + 4] == '0' or stop_waiting(key)
  if goes then
    withdraw(key, key, ARGV[i + 1], ARGV[i + 2], ARGV[i + 3], ARGV[i + 5])
  end
  verdicts[#verdicts + 1] = goes and 1 or 0
end
return verdicts
