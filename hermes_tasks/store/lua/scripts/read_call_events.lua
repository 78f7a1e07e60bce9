-- uses: reaper results
-- Gives a call's events after a cursor. If there are none yet, leaves a channel to ring.
local id, channel, after = unpack(ARGV, 2)
local record, stream = key('call', id), key('call', id, 'events')

if redis.call('EXISTS', record) == 0 then
  return {'gone'}
end
examine(id, reap())
local call = read_call(id)
local entries = redis.call('XRANGE', stream, '(' .. after, '+', 'COUNT', 100)
if call.state == 'done' and #entries < 100 then
  return {'done', entries, false, take_archive(id, call), call.has_gap}
end
if #entries == 0 then
  write_with_ttl('SADD', stream .. ':watchers', 60, channel)
end
return {'unfinished', entries, call.state == 'queued' and call.deadline and call.deadline - now}
