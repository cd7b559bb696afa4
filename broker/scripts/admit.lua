#!lua
-- Appends requests to their queues, in order, until a limit is reached.
-- This is the one script without allow-oom: a full Redis refuses new work and drains the old.
--
-- KEYS  load, queues, then whatever the items refer to
-- ARGV  max requests, max bytes, then for each request:
--       queue, job (0 if it is not one), payload, digest, timeout in ms (0 for none)
-- Returns for each: 1 if admitted, 0 if the queue is full, or the digest of the job that exists.
-- include: shared.lua

local load, queues = KEYS[1], KEYS[2]
local held = redis.call('HMGET', load, 'requests', 'bytes')
local requests, bytes = tonumber(held[1]) or 0, tonumber(held[2]) or 0
local max_requests, max_bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
local verdicts, used, full = {}, {}, false

for i = 3, #ARGV, 5 do
  local queue, job = KEYS[tonumber(ARGV[i])], KEYS[tonumber(ARGV[i + 1])]
  local payload, digest, timeout_ms = ARGV[i + 2], ARGV[i + 3], tonumber(ARGV[i + 4])
  local verdict = job and redis.call('HGET', job, 'digest')
  if not verdict then
    full = full or requests >= max_requests or bytes + #payload > max_bytes
    verdict = full and 0 or 1
  end
  if verdict == 1 then
    local entry = redis.call('XADD', queue, '*', 'request', payload, 'admitted', '1')
    requests, bytes, used[queue] = requests + 1, bytes + #payload, true
    if job then
      redis.call('DEL', job)
      redis.call('HSET', job,
        'state', 'queued', 'digest', digest, 'queue', queue, 'entry', entry, 'size', #payload)
      if timeout_ms > 0 then
        redis.call('HSET', job, 'deadline', string.format('%d', now_ms() + timeout_ms))
      end
    end
  end
  verdicts[#verdicts + 1] = verdict
end

if next(used) then
  redis.call('HSET', load, 'requests', requests, 'bytes', bytes)
  for queue in pairs(used) do
    redis.call('SADD', queues, queue)
  end
end
return verdicts
