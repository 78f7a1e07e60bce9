-- Record a client's heartbeat for the gateway calls that it is running.
---@param gateway_call_ids string[]
---@return The ids of those that nobody waits for any more.

-- `errand` is the stored name for a gateway call.
local unwanted = {}
for _, id in ipairs(gateway_call_ids) do
  local gateway_call = read_fields(key('errand', id), 'state', 'call')
  if gateway_call.state == 'taken' and read_field(key('call', gateway_call.call), 'state') == 'running' then
    redis.call('HINCRBY', key('errand', id), 'beats', 1)
  else
    table.insert(unwanted, id)
  end
end
return unwanted
