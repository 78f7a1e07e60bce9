-- Close a session and its descendants.
---@uses closing
---@param session_key string
---@param last_call_id string  The id for the call that tells the owner to clean up.
---@return 1 if that call was sent to a live owner, or else 0.

local was_sent = close_session(session_key, last_call_id)
admit_pending()
return was_sent and 1 or 0
