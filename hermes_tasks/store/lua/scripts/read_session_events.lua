-- uses: reaper
-- Gives a session's events after a cursor. If there are none yet, leaves a channel to ring.
local session, token, channel, after = unpack(ARGV, 2)
local stream = key('session', session, 'events')

if read_field(key('session', session), 'token') ~= token then
  return {'done', {}}
end
reap() -- a client's waiters share the looking, and these count among them
local entries = redis.call('XRANGE', stream, '(' .. after, '+', 'COUNT', 100)
if #entries == 0 then
  write_with_ttl('SADD', stream .. ':watchers', 60, channel)
end
return {'unfinished', entries}
