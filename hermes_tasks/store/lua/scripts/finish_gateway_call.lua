-- Store a gateway call's outcome and tell its worker, if this client claimed the call and it is still wanted.
---@uses budget
---@param gateway_call_id string
---@param channel string  The client's channel.
---@param outcome string
---@param no_room_outcome string  Stored instead if `outcome` is large and the session has no room for it.
---@return Nothing.

-- `errand` is the stored name for a gateway call.
local record_key = key('errand', gateway_call_id)
local gateway_call = read_fields(record_key, 'state', 'taker', 'call', 'session', 'profile')
if gateway_call.state ~= 'taken' or gateway_call.taker ~= channel then
  return
end
if #outcome > LARGE_BYTES and exceeded_ceiling(gateway_call) then
  outcome = no_room_outcome
end
charge(gateway_call, 'errand:' .. gateway_call_id, RECORD_BYTES + allocated_bytes(#outcome), GATEWAY_CALL_TTL)
redis.call('HSET', record_key, 'state', 'done', 'outcome', outcome)
local lease = read_field(key('call', gateway_call.call), 'lease')
local worker_channel = read_field(key('lease', lease or ''), 'queue')
if worker_channel then
  redis.call('PUBLISH', worker_channel, gateway_call_id .. ' answered')
end
