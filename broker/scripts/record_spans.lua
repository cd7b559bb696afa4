#!lua
-- Appends spans to a stream that is capped, and that expires.
--
-- KEYS  the stream
-- ARGV  the spans

for i = 1, #ARGV do
  redis.call('XADD', KEYS[1], 'MAXLEN', '~', 20000, '*', 'span', ARGV[i])
end
redis.call('EXPIRE', KEYS[1], 300)
