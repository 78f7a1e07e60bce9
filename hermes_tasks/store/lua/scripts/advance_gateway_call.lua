-- Offer a gateway call to a client, poll it, or withdraw it. Without `tool` this is safe to repeat.
--
-- The stored `state` goes from offered to taken to done, or from either of the first two to withdrawn.
---@uses approvals
---@param parent_id string  The top-level call.
---@param lease string
---@param gateway_call_id string  The id of the call of the gateway tool, which may be the top-level call.
---@param tool string?  Given only the first time, to create the gateway call.
---@param arguments string
---@param withdraw boolean
---@return {state, heartbeats, outcome, outcome size}. Besides the stored states there are 'abandoned', for a
--     call that was withdrawn after a client took it, and 'lost'. A large outcome is left out. If the session
--     has no room for the call, the state is 'overloaded' and the outcome is the exceeded limit as JSON.

local MAX_INLINE_OUTCOME_BYTES = 4096
-- `errand` is the stored name for a gateway call.
local record_key = key('errand', gateway_call_id)

-- Tell a client that the gateway call has changed, and return whether it is listening.
local function tell_client(channel)
  return channel and redis.call('PUBLISH', channel, 'errands ' .. gateway_call_id) > 0
end

local function advance()
  local parent = read_fields(key('call', parent_id),
    'state', 'lease', 'session', 'profile', 'name', 'cancel', 'gateway')
  local is_wanted = parent.state == 'running' and parent.lease == lease and not parent.cancel and not withdraw
  if tool then
    if not is_wanted then
      return {'withdrawn', 0, ''}
    end
    local exceeded = exceeded_ceiling(parent)
    if exceeded then
      return {'overloaded', 0, cjson.encode(exceeded)}
    end
    charge(parent, 'errand:' .. gateway_call_id, RECORD_BYTES + allocated_bytes(#arguments), GATEWAY_CALL_TTL)
    redis.call('HSET', record_key, 'format', FORMAT, 'state', 'offered', 'epoch', current_epoch(),
      'call', parent_id, 'session', parent.session, 'profile', parent.profile, 'caller', parent.name,
      'tool', tool, 'arguments', arguments)
    suspend_call(gateway_call_id, parent_id, parent)
  end

  local gateway_call = read_fields(record_key, 'state', 'epoch', 'beats', 'taker')
  local state = gateway_call.state or 'lost'
  if state == 'offered' and gateway_call.epoch ~= current_epoch() then
    state = 'lost' -- a client's claim may be among the writes that Redis lost
  end
  local is_open = state == 'offered' or state == 'taken'
  if not (is_open and is_wanted) then
    resume_call(gateway_call_id, parent_id)
    if is_open then
      redis.call('HSET', record_key, 'state', 'withdrawn')
      redis.call('HDEL', record_key, 'arguments')
      tell_client(gateway_call.taker)
    end
  elseif state == 'offered' and not tell_client(parent.gateway) then
    -- The client that submitted the call is gone, so try the one that last set the session's tools.
    tell_client(read_field(key('session', parent.session), 'gateway'))
  end
  redis.call('EXPIRE', record_key, GATEWAY_CALL_TTL)

  if not is_wanted and state ~= 'done' and state ~= 'lost' then
    state = gateway_call.taker and 'abandoned' or 'withdrawn'
  end
  local size = redis.call('HSTRLEN', record_key, 'outcome')
  local outcome = size <= MAX_INLINE_OUTCOME_BYTES and read_field(record_key, 'outcome')
  return {state, gateway_call.beats or 0, outcome or '', size}
end

local reply = advance()
admit_pending()
return reply
