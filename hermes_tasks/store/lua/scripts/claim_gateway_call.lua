-- uses: epoch
-- The only way from offered to taken, and so the reason that a gateway runs a tool at most once for a call.
local id, channel = unpack(ARGV, 2)
local record = key('errand', id)

local errand = read_fields(record, 'state', 'epoch', 'call', 'session', 'profile', 'caller', 'tool', 'arguments')
if errand.state ~= 'offered' or errand.epoch ~= epoch() then
  return false
end
local call = read_fields(key('call', errand.call), 'state', 'cancel')
if call.state ~= 'running' or call.cancel then
  return false
end
redis.call('HSET', record, 'state', 'taken', 'taker', channel, 'beats', 1)
redis.call('HDEL', record, 'arguments')
return {errand.session, errand.profile, errand.caller, errand.tool, errand.arguments}
