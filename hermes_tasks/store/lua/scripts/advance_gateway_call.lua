-- uses: approvals epoch
-- A worker's one step in having a gateway run a tool. Given `tool` it stores the errand, and otherwise it is safe to
-- repeat. `state` goes offered, taken, done, or to withdrawn. Gives that state, or `abandoned` for one withdrawn after it
-- was taken, or `lost`; how often the gateway has shown that it is alive; the outcome, unless it is large; and the
-- outcome's size. Gives `overloaded`, and the limit for an outcome, if the session has no room for the errand.
local parent, lease, id, tool, arguments, withdraws = unpack(ARGV, 2)
local record = key('errand', id)
local INLINE_BYTES = 4096

local call = read_fields(key('call', parent), 'state', 'lease', 'session', 'profile', 'name', 'cancel', 'gateway')
local is_wanted = call.state == 'running' and call.lease == lease and not call.cancel and withdraws == '0'
if tool ~= '' and not is_wanted then
  return {'withdrawn', 0, ''}
elseif tool ~= '' then
  local past = exceeded_ceiling(call)
  if past then
    return {'overloaded', 0, cjson.encode(past)}
  end
  charge(call, 'errand:' .. id, RECORD_BYTES + allocated(#arguments), ERRAND_TTL)
  redis.call('HSET', record, 'format', FORMAT, 'state', 'offered', 'epoch', epoch(), 'call', parent,
    'session', call.session, 'profile', call.profile, 'caller', call.name, 'tool', tool, 'arguments', arguments)
  suspend_call(id, parent, call)
end

local errand = read_fields(record, 'state', 'epoch', 'beats', 'taker')
-- After a failover, that it was taken may be among what was lost.
local state = (errand.state == 'offered' and errand.epoch ~= epoch()) and 'lost' or errand.state or 'lost'
local function tell(channel)
  return channel and redis.call('PUBLISH', channel, 'errands ' .. id) > 0
end
if state == 'offered' and is_wanted then
  if not tell(call.gateway) then -- its own client, or else the one that last opened the session
    tell(read_field(key('session', call.session), 'gateway'))
  end
elseif state ~= 'taken' or not is_wanted then
  resume_call(id, parent)
  if state == 'offered' or state == 'taken' then
    redis.call('HSET', record, 'state', 'withdrawn')
    redis.call('HDEL', record, 'arguments')
    tell(errand.taker)
  end
end
redis.call('EXPIRE', record, ERRAND_TTL)
local size = redis.call('HSTRLEN', record, 'outcome')
return {(is_wanted or state == 'done' or state == 'lost') and state or errand.taker and 'abandoned' or 'withdrawn',
  errand.beats or 0, size <= INLINE_BYTES and read_field(record, 'outcome') or '', size}
