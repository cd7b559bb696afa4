#!lua flags=allow-oom
-- Moves a pending entry into its sequence, for a producer that did not put it there.
--
-- Returns 0 while another consumer has an earlier entry of the intake, which must go first.
-- include: shared sequences

local queue, entry, sequence = KEYS[1], ARGV[1], ARGV[2]
local starts = ARGV[3] ~= '' and ARGV[3]  -- For a sequence's first request, the queue of starts.

local found = redis.call('XRANGE', queue, entry, entry)[1]
if not found or not is_pending(queue, entry) then
  return 1
elseif queue == TAG .. ':queue' and redis.call('XPENDING', queue, GROUP)[2] ~= entry then
  return 0
end
local fields = as_map(found[2])
fields.origin, fields.retried = fields.origin or entry, nil
fields.sequence, fields.starts = sequence, starts
if starts then
  note_start(sequence)
end
enter_sequence(fields)
redis.call('XACK', queue, GROUP, entry)
redis.call('XDEL', queue, entry)
return 1
