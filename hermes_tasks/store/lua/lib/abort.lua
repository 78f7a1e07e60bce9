-- Ends a call on which a script has failed, so that nobody waits for it for ever.
--
-- This is the last resort. The failure may have been in `finish_call` and have left its work half done, so
-- this code assumes nothing about the call's keys, not even their types.
---@uses finish

local function has_type(some_key, expected_type)
  return redis.call('TYPE', some_key).ok == expected_type
end

-- A call of format 1, or one that was aborted before, has its result as the last entry of its stream.
local function has_result(call_key, stream)
  local last = has_type(stream, 'stream') and redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  local last_kind = last and last[2][2]
  return has_type(call_key .. ':result', 'string') or last_kind == 'finished' or last_kind == 'ended'
end

-- Free whatever the call holds. Each step is isolated, since any of the keys may be the damaged one.
local function release_aborted_call(id, call)
  run_isolated(function() redis.call('SREM', key('session', call.session, 'calls'), id) end)
  run_isolated(function()
    if call.state ~= 'done' or charged_bytes(call, 'call:' .. id) == 0 then
      charge(call, 'call:' .. id, RECORD_BYTES + (tonumber(call.event_bytes) or 0), RESULT_TTL)
    end
  end)
  run_isolated(release_slot, id, call)
  if call.has_asked then
    run_isolated(withdraw_requests, id)
  end
  if call.state == 'queued' or call.state == 'awaiting' then
    run_isolated(release_idempotency_key, id)
  elseif call.idempotency then
    redis.call('EXPIRE', call.idempotency, RESULT_TTL)
  end
end

-- End the call as lost, unless it already has a result, and return its final status. Return false, and
-- leave the call alone, if it is running under a lease other than `lease`.
local function abort_call(id, lease)
  local call_key, stream = key('call', id), key('call', id, 'events')
  local call = {}
  if has_type(call_key, 'hash') then
    call = read_fields(call_key, 'state', 'status', 'session', 'profile', 'lease', 'idempotency', 'operation',
      'name', 'tool', 'worker', 'started', 'has_asked', 'member', 'event_bytes', 'format', 'is_unaudited')
  end
  if call.state == 'running' and call.lease ~= lease then
    return false
  end
  local status = 'lost'
  if not call.state then -- a client that waits for the call then finds it gone
    redis.call('DEL', call_key, stream, call_key .. ':result')
  elseif call.state == 'done' and has_result(call_key, stream) then
    status = call.status
  else
    if not has_type(stream, 'stream') then
      redis.call('DEL', stream)
    end
    redis.call('DEL', call_key .. ':result')
    write_with_ttl('HSET', call_key, RESULT_TTL, 'state', 'done', 'status', status, 'finished', now)
    redis.call('HDEL', call_key, 'arguments', 'label', 'queue')
    write_with_ttl('XADD', stream, RESULT_TTL, '*', 'type', 'ended',
      'data', cjson.encode({reason = 'store_error', worker = call.worker or cjson.null}))
    if is_audited(call) and call.state ~= 'done' then
      run_isolated(close_audit, id, call, status, 'broker_reset')
    end
  end
  if call.state then
    release_aborted_call(id, call)
  end
  redis.pcall('ZREM', key('queued'), id)
  redis.pcall('SREM', key('lease', call.lease or lease or '', 'calls'), id)
  run_isolated(notify, call_key .. ':waiters', call_key)
  run_isolated(notify, stream .. ':watchers', stream)
  return status
end

-- Run `step(id, ...)`, and abort the call if the step fails.
local function run_or_abort(step, id, lease, ...)
  if not run_isolated(step, id, ...) then
    run_isolated(abort_call, id, lease)
  end
end
