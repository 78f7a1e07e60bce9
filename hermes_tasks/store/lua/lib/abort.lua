-- uses: finish
-- The last resort for a call on which a script has failed. It takes nothing for granted, since the failure may have
-- been in `finish_call`, and may have left that half done.

local function is_kind(name, kind)
  return redis.call('TYPE', name).ok == kind
end

-- A call of format 1, or one that was aborted before, has its result in its stream.
local function has_result(record, stream)
  local last = is_kind(stream, 'stream') and redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  return is_kind(record .. ':result', 'string') or last and (last[2][2] == 'finished' or last[2][2] == 'ended')
end

local function release(id, call)
  isolated(function() redis.call('SREM', key('session', call.session, 'calls'), id) end)
  isolated(function()
    if call.state ~= 'done' or size_of(call, 'call:' .. id) == 0 then
      charge(call, 'call:' .. id, RECORD_BYTES + (tonumber(call.event_bytes) or 0), RESULT_TTL)
    end
  end)
  isolated(release_slot, id, call)
  if call.has_asked then
    isolated(withdraw_requests, id)
  end
  if call.state == 'queued' then
    isolated(release_idempotency_key, id)
  elseif call.idempotency then
    redis.call('EXPIRE', call.idempotency, RESULT_TTL)
  end
end

-- Ends the call as lost, unless it has its result already or runs under another lease than the one given.
-- Gives its status, or nothing if it goes on.
local function abort(id, lease)
  local record, stream = key('call', id), key('call', id, 'events')
  local call = is_kind(record, 'hash') and read_fields(record, 'state', 'status', 'session', 'profile', 'lease',
    'idempotency', 'operation', 'name', 'tool', 'worker', 'started', 'has_asked', 'member', 'event_bytes',
    'format', 'is_unaudited') or {}
  if call.state == 'running' and call.lease ~= lease then
    return false
  end
  local status = 'lost'
  if not call.state then -- whoever waits for it then finds it gone
    redis.call('DEL', record, stream, record .. ':result')
  elseif call.state == 'done' and has_result(record, stream) then
    status = call.status
  else
    if not is_kind(stream, 'stream') then
      redis.call('DEL', stream)
    end
    redis.call('DEL', record .. ':result')
    write_with_ttl('HSET', record, RESULT_TTL, 'state', 'done', 'status', status, 'finished', now)
    redis.call('HDEL', record, 'arguments', 'label', 'queue')
    write_with_ttl('XADD', stream, RESULT_TTL, '*', 'type', 'ended',
      'data', cjson.encode({reason = 'store_error', worker = call.worker or cjson.null}))
    if is_audited(call) and call.state ~= 'done' then
      isolated(close_audit, id, call, status, 'broker_reset')
    end
  end
  if call.state then
    release(id, call)
  end
  redis.pcall('ZREM', key('queued'), id)
  redis.pcall('SREM', key('lease', call.lease or lease or '', 'calls'), id)
  isolated(notify, record .. ':waiters', record)
  isolated(notify, stream .. ':watchers', stream)
  return status
end

-- Runs a step on one call, and aborts the call if that fails.
local function run_or_abort(step, id, lease, ...)
  if not isolated(step, id, ...) then
    isolated(abort, id, lease)
  end
end
