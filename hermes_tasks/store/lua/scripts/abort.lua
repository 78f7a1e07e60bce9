-- End a call on which another script has failed.
---@uses abort
---@param call_id string
---@param lease string  The caller's lease, or "" for a client.
---@return The call's final status, or nil if the call is running under another lease.

local status = abort_call(call_id, lease)
admit_pending()
return status
