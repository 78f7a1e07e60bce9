-- An event of a running call, or with a status its result. Refused once the call is no longer this lease's.
local id, lease, kind, data, status = unpack(ARGV, 2)

local call = fields(key('call', id), 'state', 'lease')
if call.state ~= 'running' or call.lease ~= lease then
  return 0
end
if status then
  finish(id, status, kind, data)
else
  emit(key('call', id, 'events'), UNFINISHED_TTL, kind, data)
end
return 1
