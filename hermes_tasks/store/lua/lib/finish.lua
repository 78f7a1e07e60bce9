-- uses: reports approvals archive
-- The ways in which a call gets its one final status.

local LASTING_FIELDS = {
  'session', 'profile', 'member', 'name', 'tool', 'task', 'operation', 'worker', 'created', 'started', 'idempotency',
  'digest', 'has_gap',
}
local SMALLEST_DROPPED, LONGEST_COMPACT_FIELD = 300, 64
local STREAM_BYTES, STREAM_NODE_BYTES = 700, 4096
-- Records of format 1 have no `is_unaudited` field. This list is final: a new operation does not belong in it.
local UNAUDITED_IN_FORMAT_1 = {info = true, close = true, close_children = true}

local function is_audited(call)
  return not (call.is_unaudited or call.format == '1' and UNAUDITED_IN_FORMAT_1[call.operation])
end

local function read_call_to_finish(id)
  return read_fields(key('call', id), 'state', 'lease', 'proposal', 'has_asked', 'is_deleted', 'is_large', 'reported',
    'event_bytes', 'format', 'is_unaudited', unpack(LASTING_FIELDS))
end

-- The record is written anew, because a hash that once held a long value stays three times as large.
-- Gives the bytes that it takes.
local function shrink_record(id, call, status, ttl, ...)
  local values, bytes = {'format', FORMAT, 'state', 'done', 'status', status, 'finished', now}, RECORD_BYTES
  for _, name in ipairs(LASTING_FIELDS) do
    if call[name] and not (name == 'member' and call.member == call.session) then
      table.insert(values, name)
      table.insert(values, call[name])
      local length = #tostring(call[name])
      bytes = bytes + (length > LONGEST_COMPACT_FIELD and RECORD_BYTES + length or 0)
    end
  end
  redis.call('DEL', key('call', id), ...)
  write_with_ttl('HSET', key('call', id), ttl, unpack(values))
  return bytes + (call.idempotency and 200 or 0)
end

-- Gives the bytes that are never dropped, and those that may be.
local function store_result(id, call, status, ttl, result)
  local stream, event_bytes = key('call', id, 'events'), tonumber(call.event_bytes) or 0
  local folds = result.folds and event_bytes <= LARGEST_FOLDED
  local ending, events = archive_events(stream, folds, result.later or {}, result.outline)
  local archive = result.packed and ending .. events .. '\n' .. result.packed or ending
  redis.call('SET', key('call', id, 'result'), archive, 'EX', ttl)
  if folds or result.is_dropped then
    return shrink_record(id, call, status, ttl, stream), allocated(#archive - #ending)
  end
  local has_stream = redis.call('EXPIRE', stream, ttl) == 1
  -- Redis allocates a stream's first node whole, and the first events fill it.
  local unused = math.max(STREAM_NODE_BYTES - event_bytes, 0)
  return shrink_record(id, call, status, ttl) + (has_stream and STREAM_BYTES + unused or 0),
    allocated(#archive - #ending) + event_bytes
end

-- `result` has an `outline`, and whichever it has of the other things that finish.lua describes.
local function finish_call(id, call, status, code, result)
  local record, stream = key('call', id), key('call', id, 'events')
  local ttl = (call.is_deleted or result.is_brief) and BRIEF_TTL or RESULT_TTL
  if call.has_asked then
    withdraw_requests(id)
  end
  if is_audited(call) then
    close_audit(id, call, status, code, result.reported)
  end
  local fixed_bytes, output_bytes = store_result(id, call, status, ttl, result)
  notify(stream .. ':watchers', stream)
  -- A small result rides along, which saves its waiter a round trip.
  local message = not call.has_gap and result.message
  local is_read = notify(record .. ':waiters', message and record .. ' ' .. message or record) and message
  if redis.call('SREM', key('session', call.session, 'calls'), id) == 1 then
    local set = output_bytes < SMALLEST_DROPPED and KEPT or is_read and DROPPABLE or UNREAD
    charge(call, 'call:' .. id, fixed_bytes + output_bytes, ttl, set)
  end
  if call.lease then
    redis.call('SREM', key('lease', call.lease, 'calls'), id)
  else
    redis.call('ZREM', key('queued'), id)
  end
  release_slot(id, call)
  if call.idempotency then
    redis.call('EXPIRE', call.idempotency, call.is_deleted and 0 or RESULT_TTL)
  end
  -- A closed session's key has its token appended, and the record is kept only for this last call.
  if string.find(call.session, '.', 1, true) then
    redis.call('DEL', key('session', call.session))
  end
end

-- Ends a call with no word from its worker. The client turns the reason into a result.
local function end_call(id, status, reason, details)
  local call = read_call_to_finish(id)
  local code = (status == 'cancelled' or status == 'timeout') and status or reason
  finish_call(id, call, status, code, {
    outline = cjson.encode({ended = {reason = reason, worker = call.worker or cjson.null, details = details}}),
    -- No limit holds back a flood of these, so they are kept only long enough for an operator to see them.
    is_brief = reason == 'overloaded',
  })
end

-- For a call that did not run, and might if it were asked for again.
local function release_idempotency_key(id)
  local call = read_fields(key('call', id), 'idempotency', 'proposal')
  if call.idempotency then
    redis.call('HDEL', key('call', id), 'idempotency')
    redis.call('DEL', call.idempotency)
  end
  if call.proposal and read_field(key('proposal', call.proposal), 'applied') == id then
    redis.call('HDEL', key('proposal', call.proposal), 'applied')
  end
end

-- Says whether a queued call may no longer start, in which case it has now ended.
local function end_if_stale(id, call)
  if call.epoch ~= epoch() then
    end_call(id, 'lost', 'broker_reset')
  elseif call.deadline and now >= tonumber(call.deadline) then
    end_call(id, 'timeout', 'deadline')
  elseif now >= last_start(call) then
    release_idempotency_key(id)
    end_call(id, 'timeout', 'queue_timeout')
  else
    return false
  end
  return true
end

-- A queued call ends here, which proves that it never ran. A running one is its worker's to stop.
local function cancel(id, reason)
  local call = read_fields(key('call', id), 'state', 'lease', 'epoch')
  if call.state == 'queued' and call.epoch ~= epoch() then
    end_call(id, 'lost', 'broker_reset')
  elseif call.state == 'queued' then
    end_call(id, 'cancelled', reason)
  elseif call.state == 'running' and redis.call('HSETNX', key('call', id), 'cancel', reason) == 1 then
    withdraw_requests(id)
    local channel = read_field(key('lease', call.lease), 'queue')
    if channel then
      redis.call('PUBLISH', channel, id .. ' ' .. reason)
    end
  end
  return call.state
end
