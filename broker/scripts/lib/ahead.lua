-- The entries that this transaction appended (see large_requests.py), by their place in ARGV.
local function entries_ahead(first)
  local entries, listed = {}, {}
  for i = first, #ARGV, 3 do
    local queue = ARGV[i]
    for _, flat in ipairs(listed[queue] and {} or redis.call('XINFO', 'GROUPS', queue)) do
      local group = as_map(flat)
      local at = string.match(group.name, '^ahead:(%d+)$')
      if at then
        entries[tonumber(at)] = group['last-delivered-id']
      end
    end
    listed[queue] = true
  end
  return entries
end
