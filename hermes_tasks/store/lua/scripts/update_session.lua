-- uses: processes
-- What a worker records of a session: which environment it has seen, or an event of a background process.
local session, token, kind, data = unpack(ARGV, 2)
local record = key('session', session)

if read_field(record, 'token') ~= token then
  return 0
end
if kind == 'seen' then
  redis.call('HSET', record, 'seen', data)
else
  emit_to_session(record, kind, data)
end
return 1
