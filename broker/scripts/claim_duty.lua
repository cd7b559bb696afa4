#!lua flags=allow-oom
-- Takes or keeps a duty that only one process may have.
--
-- Returns 1 unless the duty is another's.

local duty, process, hold_ms = KEYS[1], ARGV[1], ARGV[2]  -- 0 ms gives the duty up.

if (redis.call('GET', duty) or process) ~= process then
  return 0
end
redis.call('SET', duty, process)
redis.call('PEXPIRE', duty, hold_ms)
return 1
