-- uses: reaper results
-- Gives a finished call's result. Otherwise leaves a channel to ring, and says how long is left.
local id, channel = unpack(ARGV, 2)
local record = key('call', id)

if redis.call('EXISTS', record) == 0 then
  return {'gone'}
end
examine(id, reap())
local call = read_call(id)
if call.state == 'done' then
  local archive = take_archive(id, call)
  return {'done', archive and {} or redis.call('XREVRANGE', record .. ':events', '+', '-', 'COUNT', 1), false, archive, call.has_gap}
end
write_with_ttl('SADD', record .. ':waiters', 60, channel)
return {'unfinished', {}, call.state == 'queued' and call.deadline and call.deadline - now}
