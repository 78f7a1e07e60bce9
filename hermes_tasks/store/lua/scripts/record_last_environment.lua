-- Record the environment that a session has just used, so that the session is told when it gets another.
---@param session_key string
---@param token string  Nothing is recorded if the session has been closed since.
---@param environment_id string
---@return Nothing.

local record_key = key('session', session_key)
if read_field(record_key, 'token') == token then
  redis.call('HSET', record_key, 'seen', environment_id)
end
