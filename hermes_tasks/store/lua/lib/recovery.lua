-- Keeps a call going when its worker dies or stops.
--
-- A recoverable call does its work in a guest, which outlives the worker. Such a call is not lost with its
-- worker, but orphaned: it stays `running`, and is routed like a queued call until another worker takes it
-- over in claim.lua. These fields of its record are for that:
--
--   environment  The only environment in which it can have started anything. It is missing if there is none.
--   notices      The notices about that environment, as JSON, which its result must have.
--   lease        It is empty while the call is orphaned.
--   lost_at      When an orphan is lost, unless a worker has taken it over. `reattach_ms` is the time allowed.
--   unstarted    As JSON, the nested calls that have certainly not started: the list `ids`, and all whose
--                number is above `after`, if that is given.
--   closed_by    The call that cleans up after its session, if that has been closed.
---@uses finish

local function read_running_call(id)
  local call = read_fields(key('call', id), 'state', 'lease', 'epoch', 'session', 'profile', 'operation', 'tool',
    'task', 'label', 'queue', 'created', 'sent', 'parked', 'deadline', 'has_asked', 'cancel', 'environment',
    'lost_at', 'closed_by')
  return call.state == 'running' and call
end

-- Return how long a running call waits for another worker, in milliseconds. It is 0 if it is not recoverable.
local function read_reattach_ms(call)
  local worker = read_fields(key('lease', call.lease), 'profiles', 'recoverable')
  local served = cjson.decode(worker.profiles or '{}')[call.profile]
  local name = call.operation == 'tool' and 'tool:' .. call.tool or call.operation
  local is_recoverable = string.find(' ' .. (worker.recoverable or '') .. ' ', ' ' .. name .. ' ', 1, true)
  -- In a later epoch, the record of where the call has run may be among the writes that Redis lost.
  if not (served and is_recoverable and call.epoch == current_epoch()) or string.find(name, ' ') then
    return 0
  end
  return math.ceil(served.reattach_seconds * 1000)
end

-- End a running call as lost. Have a sweep attach to its guest soon, which stops what is left of the call.
local function lose_call(id, call, reason)
  end_call(id, 'lost', reason)
  if call.environment then
    redis.call('ZADD', key('environments'), 'XX', 'LT', now, call.environment)
  end
end

-- End an orphan that no worker may take over any more, and return whether it was ended.
local function end_if_unrecoverable(id, call)
  -- Closing the session stops the call's work, so there is nothing to attach to afterwards.
  local was_stopped = call.closed_by and (read_field(key('call', call.closed_by), 'status') == 'ok'
    or redis.call('EXISTS', key('environment', call.environment or '')) == 0)
  -- The wait for an approval postpones the deadline, and only the worker and the guest know by how much.
  local is_overdue = call.deadline and not call.has_asked and now >= tonumber(call.deadline)
  if was_stopped then
    end_call(id, 'cancelled', 'session_closed')
  elseif call.epoch ~= current_epoch() then
    lose_call(id, call, 'broker_reset')
  elseif now >= tonumber(call.lost_at) or (is_overdue and call.queue == '' and not call.closed_by) then
    lose_call(id, call, 'worker_lost')
  else
    return false
  end
  return true
end

-- Send an orphan to a worker that can take it over, unless its message is on its way there, or end it.
local function advance_orphan(id, call)
  if end_if_unrecoverable(id, call) then
    return
  end
  if not call.closed_by and needs_new_message(call, (choose_queue(call))) then
    dispatch(id, call)
  end
  local due = math.min(now + TIMINGS_MS.recheck_interval, tonumber(call.lost_at))
  write_with_ttl('ZADD', key('queued'), UNFINISHED_TTL, due, id)
end

-- Take a running call away from its worker, and return true. Return false if the call is not recoverable.
-- `last_nested` is the number of the last nested call that the worker has started, if that is known. The
-- next check of the call routes it.
local function orphan_call(id, call, last_nested)
  local reattach_ms = read_reattach_ms(call)
  if reattach_ms == 0 then
    return false
  end
  local unapproved_ids = list_unapproved_calls(id)
  local unstarted = {after = last_nested, ids = unapproved_ids[1] and unapproved_ids}
  for _, waiting_id in ipairs(redis.call('SMEMBERS', key('call', id, 'asking'))) do
    if redis.call('HEXISTS', key('approval', waiting_id), 'request') == 0 then
      -- It is a gateway call, whose answer no worker waits for any more.
      redis.call('DEL', key('errand', waiting_id))
      resume_call(waiting_id, id)
    end
  end
  redis.call('SREM', key('lease', call.lease, 'calls'), id)
  redis.call('HDEL', key('call', id), 'queue')
  redis.call('HSET', key('call', id), 'lease', '', 'lost_at', now + reattach_ms, 'reattach_ms', reattach_ms,
    'unstarted', cjson.encode(unstarted))
  write_with_ttl('ZADD', key('queued'), UNFINISHED_TTL, now, id)
  -- The set is removed with the environment's record, so it must not be written after that.
  if call.environment and redis.call('EXISTS', key('environment', call.environment)) == 1 then
    write_with_ttl('SADD', key('environment', call.environment, 'orphans'), SESSION_TTL, id)
  end
  return true
end
