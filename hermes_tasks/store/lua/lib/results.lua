-- uses: admission
-- Reading a finished call.

local function read_call(id)
  return read_fields(key('call', id), 'state', 'deadline', 'session', 'profile', 'has_gap')
end

-- From here on its output may be dropped. A call of format 1 has no archive: its result is its stream's last entry.
local function take_archive(id, call)
  if move_entry(call, 'call:' .. id, UNREAD, DROPPABLE) then
    request_slot(call)
  end
  return redis.call('GET', key('call', id, 'result'))
end
