-- Claim a gateway call for a client. This is the only way from offered to taken, and so the reason that a
-- gateway runs a tool at most once for a call.
---@uses epoch
---@param gateway_call_id string
---@param channel string  The client's channel.
---@return {root's key, profile, calling session's name, tool, arguments}, or nil if it is no longer on offer.

-- `errand` is the stored name for a gateway call.
local record_key = key('errand', gateway_call_id)
local stored = read_fields(record_key,
  'state', 'epoch', 'call', 'session', 'profile', 'caller', 'tool', 'arguments')
if stored.state ~= 'offered' or stored.epoch ~= current_epoch() then
  return false
end
local parent = read_fields(key('call', stored.call), 'state', 'cancel')
if parent.state ~= 'running' or parent.cancel then
  return false
end
-- `beats` is the stored name for the number of the client's heartbeats.
redis.call('HSET', record_key, 'state', 'taken', 'taker', channel, 'beats', 1)
redis.call('HDEL', record_key, 'arguments')
return {stored.session, stored.profile, stored.caller, stored.tool, stored.arguments}
