-- Creates a session, or adds grants to one, which can only narrow it. `token` tells it from an earlier
-- session of the same name.
local session, profile, name, token, secret, cwd, new_grants = unpack(ARGV, 2)
local record = key('session', session)

if redis.call('EXISTS', record) == 0 then
  redis.call('HSET', record, 'format', FORMAT, 'profile', profile, 'name', name, 'token', token, 'secret', secret)
  if cwd ~= '' then
    redis.call('HSET', record, 'cwd', cwd)
  end
end
local grants = redis.call('HGET', record, 'grants') or '\n'
for grant in string.gmatch(new_grants, '[^\n]+') do
  if not string.find(grants, '\n' .. grant .. '\n', 1, true) then
    grants = grants .. grant .. '\n'
  end
end
keep('HSET', record, SESSION_TTL, 'grants', grants)
return redis.call('HMGET', record, 'token', 'grants', 'cwd')
