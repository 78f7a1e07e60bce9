-- Cancel a call.
---@uses finish
---@param call_id string
---@param reason string
---@param revoke_channel string?  Where to broadcast Celery's revoke, if the call was unfinished.
---@param revoke_message string?
---@return 1 if the call was unfinished, or else 0.

local state = cancel_call(call_id, reason)
local was_unfinished = state and state ~= 'done'
if was_unfinished and revoke_channel then
  redis.call('PUBLISH', revoke_channel, revoke_message)
end
admit_pending()
return was_unfinished and 1 or 0
