#!lua flags=allow-oom
-- Takes back an order that has failed, unless another has replaced it meanwhile.
--
-- Returns 1 if it has taken the order back.

local wanted, changes = KEYS[1], KEYS[2]
local model, revision, replacement = ARGV[1], ARGV[2], ARGV[3]  -- The replacement may be ''.

local standing = redis.call('HGET', wanted, model)
if standing and cjson.decode(standing).revision == revision then
  if replacement == '' then
    redis.call('HDEL', wanted, model)
  else
    redis.call('HSET', wanted, model, replacement)
  end
  redis.call('XADD', changes, 'MAXLEN', 1, '*', 'changed', 1)
  return 1
end
