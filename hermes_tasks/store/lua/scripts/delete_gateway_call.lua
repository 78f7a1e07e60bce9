-- Delete a gateway call whose worker has fetched its large outcome.
---@uses budget
---@param gateway_call_id string
---@return Nothing.

-- `errand` is the stored name for a gateway call.
local name = 'errand:' .. gateway_call_id
local account = read_fields(key(name), 'session', 'profile')
if account.session then
  redis.call('UNLINK', key(name))
  refund(account, name)
end
