#!lua flags=allow-oom
-- Sends a notice to a model's consumers.
-- include: shared

local kind, text = ARGV[1], ARGV[2]
notify(kind, text)
