#!lua flags=allow-oom
-- Takes or keeps a duty that only one process may have.
--
-- KEYS  the duty
-- ARGV  the process, and for how many ms; 0 gives it up
-- Returns 1 unless it is another's.

if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then
  return 0
end
redis.call('SET', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1
