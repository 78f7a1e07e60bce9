-- uses: reports
-- A running call's events and audit entries. Refused once the call is no longer this lease's.
-- An event for which there is no room is left out, and the call's result then has a notice.
local id, lease = ARGV[2], ARGV[3]
local record, stream = key('call', id), key('call', id, 'events')

local call = read_fields(record, 'state', 'lease', 'session', 'profile', 'name', 'worker', 'reported', 'event_bytes', 'has_gap')
if call.state ~= 'running' or call.lease ~= lease then
  return
end
local has_events = false

store_reports(id, call, 4, (#ARGV - 3) / 3, function(kind, data)
  local bytes = EVENT_BYTES + allocated(#data)
  has_events = true
  if IS_FULL or is_next_step(call, bytes) and exceeded_ceiling(call) then
    call.has_gap = 1
  else
    count_event(id, call, bytes)
    redis.call('XADD', stream, '*', 'type', kind, 'data', data)
  end
end)
if has_events then
  redis.call('HSET', record, 'reported', call.reported, 'event_bytes', call.event_bytes or 0,
    unpack(call.has_gap and {'has_gap', 1} or {}))
  redis.call('EXPIRE', stream, UNFINISHED_TTL)
  notify(stream .. ':watchers', stream)
end
