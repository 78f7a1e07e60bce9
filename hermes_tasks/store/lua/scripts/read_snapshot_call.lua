-- Read what a call needs to take a snapshot at most once, whichever workers run it.
---@param call_id string
---@param lease string
---@return {Redis's time, when the call was submitted, 1 if it has finished a restore}, or nil if the call is not
--     running under this lease, or has been cancelled. So the session had not been deleted at that time.

local call = read_fields(key('call', call_id), 'state', 'lease', 'cancel', 'created', 'has_restored')
if call.state ~= 'running' or call.lease ~= lease or call.cancel then
  return false
end
return {now, call.created, call.has_restored and 1 or 0}
