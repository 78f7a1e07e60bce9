-- uses: routing
-- Cancels a session's calls and frees its name. If a worker may hold something of it, the record moves
-- aside and a last call, `id`, tells that worker. Gives 1 if that call is worth waiting for.
local session, id = unpack(ARGV, 2)
local record = key('session', session)

local held = fields(record, 'profile', 'name', 'owner', 'token')
if not held.profile then
  return 0
end
for _, call in ipairs(redis.call('SMEMBERS', record .. ':calls')) do
  cancel(call, 'session_closed')
end
redis.call('DEL', record .. ':events')
ring(record .. ':events:watchers', record .. ':events')
redis.call('ZREM', key('environments'), session)
if not held.owner then
  redis.call('DEL', record)
  return 0
end
local call = {session = session .. '.' .. held.token, profile = held.profile, task = 'call_tool', label = '{}'}
redis.call('RENAME', record, key('session', call.session))
redis.call('EXPIRE', key('session', call.session), RESULT_TTL)
add_call(id, call, 'tool', 'session.close', 'operation', 'close', 'arguments', '{}', 'name', held.name)
dispatch(id, call)
local owner = redis.call('HGET', key('session', call.session), 'owner')
return is_live(owner) and 1 or 0
