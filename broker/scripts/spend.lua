#!lua flags=allow-oom
-- Deletes the entries of an inbox that its client has read.
--
-- Returns how many entries the inbox has ever had, if it is now empty; or else nil.
-- include: shared

local inbox, entries = KEYS[1], ARGV
for _, entry in ipairs(entries) do
  redis.call('XDEL', inbox, entry)
end
if redis.call('XLEN', inbox) == 0 then
  return as_map(redis.pcall('XINFO', 'STREAM', inbox))['entries-added']
end
