#!lua flags=allow-oom
-- A coordinator says how many steps it has waiting for a model, and learns what else waits.
--
-- ARGV  coordinator, then pairs of a level (or 'rows') and a count
-- Returns, for each pair, how much waits elsewhere.
-- include: shared waiting

local TTL_MS = 3000
local demand, elsewhere, any = {expires = now_ms() + TTL_MS}, {}, false
for i = 2, #ARGV, 2 do
  demand[ARGV[i]], any = tonumber(ARGV[i + 1]), any or ARGV[i + 1] ~= '0'
  elsewhere[#elsewhere + 1] = count_waiting(ARGV[i], ARGV[1])
end
if any then
  redis.call('HSET', TAG .. ':demand', ARGV[1], cmsgpack.pack(demand))
  redis.call('PEXPIRE', TAG .. ':demand', TTL_MS)
else
  redis.call('HDEL', TAG .. ':demand', ARGV[1])
end
return elsewhere
