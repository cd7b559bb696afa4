-- Every script starts with this. While a cluster moves a slot, its keys are on two nodes, and a
-- script would fail half-way, at the first that is elsewhere. Just then, so does reading a key
-- that never exists.
if KEYS[1] then
  local probe = redis.pcall('EXISTS', KEYS[1] .. ':')
  if type(probe) == 'table' then
    local moving = string.find(probe.err, 'local key') or string.find(probe.err, 'migrat')
    return moving and redis.error_reply('TRYAGAIN the slot is being moved') or probe
  end
end
