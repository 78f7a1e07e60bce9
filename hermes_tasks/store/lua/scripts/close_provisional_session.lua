-- Close a root that was opened only for one operation, unless anyone else has opened it or is using it.
---@uses closing, summaries
---@param session_key string
---@param last_call_id string  As for close_session.lua.
---@return {1 if it is provisional or else 0, 1 if the last call was sent to a live owner or else 0}.

local record_key = key('session', session_key)
local is_provisional = read_field(record_key, 'token') and read_field(record_key, 'provisional')
local was_sent = false
if is_provisional and redis.call('EXISTS', record_key .. ':calls', record_key .. ':children') == 0 then
  was_sent = close_session(session_key, last_call_id)
  keep_closed_summary(session_key)
end
admit_pending()
return {is_provisional and 1 or 0, was_sent and 1 or 0}
