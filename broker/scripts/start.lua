#!lua flags=allow-oom
-- Records that requests are about to run. Only jobs and retried requests need it.
--
-- KEYS  progress, then whatever the items refer to
-- ARGV  how often a retried request may start (-1 for no limit), then for each request:
--       queue, entry, request key, job (0 if it is not one), 1 if it is retried
-- Returns for each: 'run'; 'over' if it is finished or another's; 'exhausted'; or the number of
-- responses that an earlier run published, which this one must not continue.
-- include: shared.lua

local progress, max_retries = KEYS[1], tonumber(ARGV[1])

local function judge(queue, entry, key, job, retried)
  local state = job and redis.pcall('HGET', job, 'state')
  if not is_pending(queue, entry) or is_finished(state) then
    return 'over'
  elseif retried and redis.call('HEXISTS', progress, 'published:' .. key) == 1 then
    return tonumber(redis.call('HGET', progress, 'published:' .. key))
  elseif retried and max_retries >= 0
    and redis.call('HINCRBY', progress, 'attempts:' .. key, 1) > max_retries then
    return 'exhausted'
  elseif job then
    redis.call('HSET', job, 'state', 'running')
  end
  return 'run'
end

local verdicts = {}
for i = 2, #ARGV, 5 do
  verdicts[#verdicts + 1] = judge(
    KEYS[tonumber(ARGV[i])], ARGV[i + 1], ARGV[i + 2], KEYS[tonumber(ARGV[i + 3])],
    ARGV[i + 4] == '1')
end
return verdicts
