-- Record the environment that a call is about to use, so that a worker that takes the call over finds it.
-- The call's session has then been told of that environment, and is told again when it gets another.
---@uses heads, loss_notice
---@param call_id string
---@param lease string
---@param environment_id string?  Without it, record that the call has not used any yet.
---@param notices string  What the call's result must say about the environment, as a JSON list.
---@param session_key string
---@param token string?  The session's record is left alone without it, or if the session has been closed since.
---@return 1, or 0 if the call is no longer running under this lease.

local call_key, record_key = key('call', call_id), key('session', session_key)
local call = read_fields(call_key, 'state', 'lease', 'session')
if call.state ~= 'running' or call.lease ~= lease then
  return 0
end
if not environment_id then
  redis.call('HDEL', call_key, 'environment')
  return 1
end
redis.call('HSET', call_key, 'environment', environment_id, 'notices', notices)
mark_unsaved(call.session)
if read_field(record_key, 'token') == token then
  begin_loss_notice(call_id, call.session, session_key)
  redis.call('HSET', record_key, 'seen', environment_id)
end
return 1
