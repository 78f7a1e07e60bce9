-- Close a session and its descendants.
---@uses closing, summaries
---@param session_key string
---@param last_call_id string  The id for the call that tells the owner to clean up.
---@return 1 if that call was sent to a live owner, or else 0.

local was_open = read_field(key('session', session_key), 'token')
local was_sent = close_session(session_key, last_call_id)
if was_open then
  keep_closed_summary(session_key)
end
admit_pending()
return was_sent and 1 or 0
