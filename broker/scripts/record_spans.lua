#!lua
-- Appends spans to a stream that is capped, and that expires.

local stream, spans = KEYS[1], ARGV
for _, span in ipairs(spans) do
  redis.call('XADD', stream, 'MAXLEN', '~', 20000, '*', 'span', span)
end
redis.call('EXPIRE', stream, 300)
