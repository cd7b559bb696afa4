-- Every script starts with this. While a cluster moves a slot, its keys are on two nodes, and a
-- script would fail half-way, at the first that is elsewhere. Reading a key that never exists
-- fails in the same way, so this probe stops the script before it has written anything.
if KEYS[1] then
  local probe = redis.pcall('EXISTS', KEYS[1] .. ':')
  if type(probe) == 'table' then
    local moving = string.find(probe.err, 'local key') or string.find(probe.err, 'migrat')
    return moving and redis.error_reply('TRYAGAIN the slot is being moved') or probe
  end
end
