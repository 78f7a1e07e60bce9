-- uses: routing
-- The only way from queued to running, and so the reason that a call starts at most once.
-- `attempt` lets a worker that missed the reply ask again.
local id, lease, attempt = unpack(ARGV, 2)
local record = key('call', id)

local call = fields(record,
  'state', 'status', 'attempt', 'session', 'profile', 'tool', 'operation', 'deadline', 'cancel')
local asked_before = call.state == 'running' and call.attempt == attempt
if call.state ~= 'queued' and not asked_before then
  return {call.status or 'gone'}
end
local session = fields(key('session', call.session),
  'token', 'secret', 'grants', 'cwd', 'owner', 'fence', 'place', 'environment', 'moved')

if not asked_before then
  if call.deadline and now >= tonumber(call.deadline) then
    end_call(id, 'timeout', 'deadline')
    return {'timeout'}
  end
  if not session.token then
    end_call(id, 'cancelled', 'session_closed')
    return {'cancelled'}
  end
  local serving = redis.call('HGET', key('serving', call.profile), lease)
  local takes_over = serving and session.owner ~= lease
    and not (session.owner and redis.call('EXISTS', key('lease', session.owner)) == 1)
    and (not session.place or session.place == string.match(serving, ' (.*)$'))
  if takes_over then
    session.fence = take_session(call.session, lease)
  elseif not serving or session.owner ~= lease then
    dispatch(id, queued_call(id))
    return {'passed_on'}
  end
  local worker = redis.call('HGET', key('lease', lease), 'name')
  redis.call('HSET', record, 'state', 'running', 'lease', lease, 'attempt', attempt, 'worker', worker, 'started', now)
  redis.call('EXPIRE', record, UNFINISHED_TTL)
  redis.call('ZREM', key('queued'), id)
  keep('SADD', key('lease', lease, 'calls'), UNFINISHED_TTL, id)
  emit(key('call', id, 'events'), UNFINISHED_TTL, 'started', cjson.encode({worker = worker}))
  if session.moved then
    redis.call('HDEL', key('session', call.session), 'moved')
  end
end

return {'claimed', redis.call('HGET', record, 'arguments'), cjson.encode({
  id = id, profile = call.profile, tool = call.tool, operation = call.operation, cancel = call.cancel or nil,
  seconds_left = call.deadline and (call.deadline - now) / 1000 or nil,
  session = {
    key = call.session, token = session.token or '', secret = session.secret or '', grants = session.grants or '',
    cwd = session.cwd or nil, fence = session.fence or 0, moved = session.moved and true,
    had_environment = session.environment and true,
  },
})}
