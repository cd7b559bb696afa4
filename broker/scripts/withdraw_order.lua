#!lua flags=allow-oom
-- Takes back an order that has failed, unless another has replaced it meanwhile.
--
-- KEYS  orders, changes
-- ARGV  model, the order's revision, the order to put in its place or ''

local standing = redis.call('HGET', KEYS[1], ARGV[1])
if standing and cjson.decode(standing).revision == ARGV[2] then
  if ARGV[3] == '' then
    redis.call('HDEL', KEYS[1], ARGV[1])
  else
    redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
  end
  redis.call('XADD', KEYS[2], 'MAXLEN', 1, '*', 'changed', 1)
end
