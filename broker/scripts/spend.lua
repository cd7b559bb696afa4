#!lua flags=allow-oom
-- Deletes the entries of an inbox that its client has read.
--
-- KEYS  the inbox
-- ARGV  the entries
-- Returns how many entries it has ever had, if it is now empty; or else nil.
-- include: shared

for _, entry in ipairs(ARGV) do
  redis.call('XDEL', KEYS[1], entry)
end
if redis.call('XLEN', KEYS[1]) == 0 then
  return as_map(redis.pcall('XINFO', 'STREAM', KEYS[1]))['entries-added']
end
