-- How much waits for a model, by level and as 'rows': in Redis, and as steps at coordinators.
local function count_waiting(name, except_coordinator)
  local total, now = tonumber(redis.call('HGET', LOAD, 'waiting:' .. name)) or 0, now_ms()
  for coordinator, packed in pairs(as_map(redis.call('HGETALL', TAG .. ':demand'))) do
    local demand = cmsgpack.unpack(packed)
    if demand.expires < now then
      redis.call('HDEL', TAG .. ':demand', coordinator)
    elseif coordinator ~= except_coordinator then
      total = total + (demand[name] or 0)
    end
  end
  return total
end
