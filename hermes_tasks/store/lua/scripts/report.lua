-- Store a running call's live events and audit entries, unless it is no longer running under this lease. This
-- is safe to repeat. An event for which there is no room is left out, and the call's result then has a
-- notice.
---@uses reports
---@param call_id string
---@param lease string
---@param reports {number, kind, data}[]
---@return 0 if the worker has been given up for dead.

local EVENT_OVERHEAD_BYTES = 64
local call_key, stream = key('call', call_id), key('call', call_id, 'events')

local call = read_fields(call_key,
  'state', 'lease', 'session', 'profile', 'name', 'worker', 'reported', 'event_bytes', 'has_gap')
if call.state ~= 'running' or call.lease ~= lease then
  return redis.call('EXISTS', key('lease', lease))
end

local has_events = false
store_reports(call_id, call, reports, function(kind, data)
  local bytes = EVENT_OVERHEAD_BYTES + allocated_bytes(#data)
  has_events = true
  if IS_FULL or (is_charge_due(call, bytes) and exceeded_ceiling(call)) then
    call.has_gap = 1
  else
    count_event(call_id, call, bytes)
    redis.call('XADD', stream, '*', 'type', kind, 'data', data)
  end
end)
if has_events then
  local gap_field = call.has_gap and {'has_gap', 1} or {}
  redis.call('HSET', call_key,
    'reported', call.reported, 'event_bytes', call.event_bytes or 0, unpack(gap_field))
  redis.call('EXPIRE', stream, UNFINISHED_TTL)
  notify(stream .. ':watchers', stream)
end
