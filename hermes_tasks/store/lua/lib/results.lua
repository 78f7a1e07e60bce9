-- Reads a call's state and result for a waiting client.
---@uses admission

local function read_call_state(id)
  return read_fields(key('call', id), 'state', 'deadline', 'session', 'profile', 'has_gap')
end

-- Return the milliseconds until a queued call's deadline, or false.
-- Once a call runs, its worker enforces the deadline.
local function time_left_in_queue(call)
  return call.state == 'queued' and call.deadline and call.deadline - now
end

-- Return a finished call's archive. The result now counts as read, so it may be dropped to admit a waiting
-- call. An aborted call or one of format 1 has no archive: its result is the last entry of its stream.
local function read_archive(id, call)
  if move_entry(call, 'call:' .. id, UNREAD, DROPPABLE) then
    request_slot(call)
  end
  return redis.call('GET', key('call', id, 'result'))
end
