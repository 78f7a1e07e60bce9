-- Finishes a call, once: with its worker's result, or because it was cancelled, timed out or lost.
---@uses reports, approvals, archive, proposals, loss_notice

-- The fields of a call's record that remain when it has finished.
local FINISHED_CALL_FIELDS = {
  'session', 'profile', 'member', 'name', 'tool', 'task', 'operation', 'worker', 'created', 'started',
  'idempotency', 'digest', 'has_gap', 'root_name',
}

local function is_audited(call)
  if call.format == '1' then
    -- Such a record has no `is_unaudited`. This list is final: a new operation does not belong in it.
    return call.operation ~= 'info' and call.operation ~= 'close' and call.operation ~= 'close_children'
  end
  return not call.is_unaudited
end

local function read_call_to_finish(id)
  return read_fields(key('call', id), 'state', 'lease', 'proposal', 'has_asked', 'is_deleted', 'is_large',
    'reported', 'event_bytes', 'format', 'is_unaudited', 'seen_before', unpack(FINISHED_CALL_FIELDS))
end

-- Replace the call's record with that of a finished call, and return the bytes that it takes. The hash is
-- written anew, because one that has ever held a long value stays three times as large. `...` are other keys
-- to delete along with the old record.
local function rewrite_finished_record(id, call, status, ttl, ...)
  local MAX_COMPACT_VALUE_BYTES = 64 -- Redis's `hash-max-listpack-value`
  local IDEMPOTENCY_KEY_BYTES = 200
  local values, bytes = {'format', FORMAT, 'state', 'done', 'status', status, 'finished', now}, RECORD_BYTES
  for _, name in ipairs(FINISHED_CALL_FIELDS) do
    local is_redundant = name == 'member' and call.member == call.session
    if call[name] and not is_redundant then
      table.insert(values, name)
      table.insert(values, call[name])
      local length = #tostring(call[name])
      if length > MAX_COMPACT_VALUE_BYTES then
        bytes = bytes + RECORD_BYTES + length
      end
    end
  end
  redis.call('DEL', key('call', id), ...)
  write_with_ttl('HSET', key('call', id), ttl, unpack(values))
  return bytes + (call.idempotency and IDEMPOTENCY_KEY_BYTES or 0)
end

-- Store the call's archive and its finished record. Return the bytes that are never dropped, and the bytes
-- of output, which may be.
local function store_result(id, call, status, ttl, result)
  local MAX_ARCHIVED_STREAM_BYTES = 2 * MIB
  local STREAM_BYTES, STREAM_NODE_BYTES = 700, 4096
  local stream, event_bytes = key('call', id, 'events'), tonumber(call.event_bytes) or 0
  local includes_stream = result.has_all_output and event_bytes <= MAX_ARCHIVED_STREAM_BYTES
  local first_line, events = archive_events(stream, includes_stream, result.last_events or {}, result.outline)
  local archive = first_line
  if result.packed then
    archive = first_line .. events .. '\n' .. result.packed
  end
  redis.call('SET', key('call', id, 'result'), archive, 'EX', ttl)
  local output_bytes = allocated_bytes(#archive - #first_line)
  if includes_stream or result.is_dropped then
    return rewrite_finished_record(id, call, status, ttl, stream), output_bytes
  end
  local stream_overhead = 0
  if redis.call('EXPIRE', stream, ttl) == 1 then
    -- Redis allocates a stream's first node whole, and the first events fill it.
    stream_overhead = STREAM_BYTES + math.max(STREAM_NODE_BYTES - event_bytes, 0)
  end
  return rewrite_finished_record(id, call, status, ttl) + stream_overhead, output_bytes + event_bytes
end

-- Finish a call: audit it, store its result, notify its waiters and free its slots. `call` comes from
-- `read_call_to_finish`, and `code` is the error's code. `result` has these fields, of which only the first
-- is required:
--
--   outline         The fields that are never dropped, as JSON. See lib/archive.lua.
--   packed          The packed result and output.
--   message         The result as JSON, to publish to the waiters.
--   audit_entry     The worker's entry for the end of the call.
--   last_events     The events that came with the result.
--   has_all_output  True if `packed` has all of the live output, so that the stream can go.
--   is_dropped      True if there was no room for `packed`.
--   is_brief        True to keep the result for only BRIEF_TTL.
local function finish_call(id, call, status, code, result)
  local MIN_DROPPABLE_BYTES = 300
  local call_key, stream = key('call', id), key('call', id, 'events')
  local ttl = (call.is_deleted or result.is_brief) and BRIEF_TTL or RESULT_TTL
  if call.has_asked then
    withdraw_requests(id)
  end
  if call.seen_before then
    end_loss_notice(call, result.packed and status ~= 'lost')
  end
  if is_audited(call) then
    close_audit(id, call, status, code, result.audit_entry)
  end
  local fixed_bytes, output_bytes = store_result(id, call, status, ttl, result)
  notify(stream .. ':watchers', stream)
  -- A small result goes in the notification, which saves its waiter a round trip. After a gap in the events
  -- the waiter must read the record, to add a notice.
  local message = not call.has_gap and result.message
  local was_received = notify(call_key .. ':waiters', message and call_key .. ' ' .. message or call_key)
  if redis.call('SREM', key('session', call.session, 'calls'), id) == 1 then
    local set = UNREAD
    if output_bytes < MIN_DROPPABLE_BYTES then
      set = KEPT
    elseif message and was_received then
      set = DROPPABLE
    end
    charge(call, 'call:' .. id, fixed_bytes + output_bytes, ttl, set)
  end
  if call.lease and call.lease ~= '' then
    redis.call('SREM', key('lease', call.lease, 'calls'), id)
  else
    redis.call('ZREM', key('queued'), id)
  end
  release_slot(id, call)
  if call.idempotency then
    redis.call('EXPIRE', call.idempotency, call.is_deleted and 0 or RESULT_TTL)
  end
  -- A closing session's key ends in its token, and its record was kept only for this last call.
  if string.find(call.session, '.', 1, true) then
    redis.call('DEL', key('session', call.session))
  end
end

-- Finish a call without a result from a worker. The client turns `reason` into a result (model/reasons.py).
local function end_call(id, status, reason, details)
  local call = read_call_to_finish(id)
  local code = (status == 'cancelled' or status == 'timeout') and status or reason
  local ended = {reason = reason, worker = call.worker or cjson.null, details = details}
  if call.has_asked and call.state ~= 'running' then -- it was handed back, so its tool has not started
    ended.handed_back = read_field(key('call', id), 'handed_back') or nil
  end
  finish_call(id, call, status, code, {
    outline = cjson.encode({ended = ended}),
    -- No limit bounds the number of refused calls, so each is kept only long enough for an operator to see.
    is_brief = reason == 'overloaded',
  })
end

-- Free the idempotency key and the proposal of a call that did not run, so that a retry can run.
local function release_idempotency_key(id)
  local call = read_fields(key('call', id), 'idempotency', 'proposal')
  if call.idempotency then
    redis.call('HDEL', key('call', id), 'idempotency')
    redis.call('DEL', call.idempotency)
  end
  if call.proposal then
    release_proposal(call.proposal, id)
  end
end

-- End a queued call if it may no longer start, and return whether it was ended.
local function end_if_stale(id, call)
  if call.epoch ~= current_epoch() then
    end_call(id, 'lost', 'broker_reset')
  elseif call.deadline and now >= tonumber(call.deadline) then
    end_call(id, 'timeout', 'deadline')
  elseif now >= queue_deadline(call) then
    release_idempotency_key(id)
    end_call(id, 'timeout', 'queue_timeout')
  else
    return false
  end
  return true
end

-- End an awaiting call that may no longer start, or time its request out if that is due.
local function advance_awaiting_call(id)
  if read_field(key('call', id), 'epoch') ~= current_epoch() then
    end_call(id, 'lost', 'broker_reset')
  else
    time_out_request(id)
  end
end

-- Cancel a call, and return the state that it was in. A queued or awaiting call ends here, which proves that
-- it never ran. A running call is only flagged, and its worker is told to stop it.
local function cancel_call(id, reason)
  local call = read_fields(key('call', id), 'state', 'lease', 'epoch')
  local is_unclaimed = call.state == 'queued' or call.state == 'awaiting'
  if is_unclaimed and call.epoch ~= current_epoch() then
    end_call(id, 'lost', 'broker_reset')
  elseif is_unclaimed then
    if read_field(key('call', id), 'proposal') then -- it is still pending, so it must still be applicable
      release_idempotency_key(id)
    end
    end_call(id, 'cancelled', reason)
  elseif call.state == 'running' and redis.call('HSETNX', key('call', id), 'cancel', reason) == 1 then
    withdraw_requests(id)
    local worker_channel = read_field(key('lease', call.lease), 'queue')
    if worker_channel then
      redis.call('PUBLISH', worker_channel, id .. ' ' .. reason)
    end
  end
  return call.state
end
