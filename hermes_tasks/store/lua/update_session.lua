-- What a worker records of a session: that it has an environment, or an event of a background process.
local session, token, kind, data, place = unpack(ARGV, 2)
local record = key('session', session)

if redis.call('HGET', record, 'token') ~= token then
  return 0
end
if kind == 'environment' then
  redis.call('HSET', record, 'environment', data, 'place', place)
  keep('ZADD', key('environments'), SESSION_TTL, now, session)
  redis.call('ZREMRANGEBYSCORE', key('environments'), '-inf', now - SESSION_TTL * 1000)
else
  emit(record .. ':events', UNFINISHED_TTL, kind, data)
  redis.call('XTRIM', record .. ':events', 'MAXLEN', 1000)
end
return 1
