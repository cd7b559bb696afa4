#!lua flags=allow-oom
-- Tells a model's consumers something.
--
-- ARGV  kind, text
-- include: shared

notify(ARGV[1], ARGV[2])
