-- Append an event of a background process to its session's stream.
---@uses processes
---@param session_key string
---@param token string  Nothing is appended if the session has been closed since.
---@param kind string
---@param data string  The event's fields, as JSON.
---@return Nothing.

local record_key = key('session', session_key)
if read_field(record_key, 'token') == token then
  emit_session_event(record_key, kind, data)
end
