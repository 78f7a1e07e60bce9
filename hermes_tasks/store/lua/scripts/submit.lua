-- Store a new call, and push its Celery message if it gets a slot. This is safe to repeat with the same id.
---@uses session_tree, finish, summaries
---@param call_id string
---@param session_key string  The calling session.
---@param task string  The name of the Celery task.
---@param label string  What Celery's tools show as the task's keyword arguments.
---@param tool string
---@param operation string
---@param is_audited_operation boolean
---@param arguments string  The tool's arguments, as JSON.
---@param timeout_ms number?
---@param idempotency_key string?  A digest of the session and the caller's key.
---@param content_digest string?  A digest of the tool and its arguments, to detect a key that is reused for
--     another call.
---@param proposal_id string?  The proposal that the call applies.
---@param gateway_channel string?  The client's channel, if the client has the session's gateway tools.
---@param waiter_channel string?  The client's channel, to notify when the call finishes.
---@param refusal_outline string?  For a call that the client has already refused, and that is only to be
--     stored and audited: its result's outline.
---@param refusal_packed string?  That result, packed.
---@param not_after number  The time at which the client gives up. A call that arrives later is not stored.
---@param unanswered_epoch string?  If an earlier attempt got no reply, the epoch that it may have reached.
---@return {outcome, call id, epoch, Redis's time, the exceeded limit as JSON}. `Submission` in store/calls.py
--     describes the outcomes.

local MAX_RECENT_CALLS = 1000

-- Return the outcome and the id of the earlier call, if the idempotency key stands for one.
local function find_earlier_call()
  local earlier_id = redis.call('GET', key('key', idempotency_key))
  local earlier_digest = earlier_id and read_field(key('call', earlier_id), 'digest')
  if earlier_digest then
    return earlier_digest == content_digest and 'known' or 'conflict', earlier_id
  end
end

-- Write the call's record, and return the fields that admission and routing need.
local function store_call(root, caller)
  local call = {
    session = root, profile = caller.profile, task = task, label = label, size = #arguments, created = now,
  }
  local optional_fields = {}
  local function set_if_given(name, value)
    if value then
      call[name] = value
      table.insert(optional_fields, name)
      table.insert(optional_fields, value)
    end
  end

  if idempotency_key then
    redis.call('SET', key('key', idempotency_key), call_id, 'EX', UNFINISHED_TTL)
    set_if_given('idempotency', key('key', idempotency_key))
    set_if_given('digest', content_digest)
  end
  set_if_given('root_name', root ~= session_key and read_field(key('session', root), 'name'))
  set_if_given('proposal', proposal_id)
  set_if_given('is_unaudited', not is_audited_operation and 1)
  set_if_given('gateway', gateway_channel)
  set_if_given('deadline', timeout_ms and now + timeout_ms)
  create_call(call_id, call, 'tool', tool, 'operation', operation, 'arguments', arguments,
    'name', caller.name, 'member', session_key, unpack(optional_fields))
  return call
end

-- Return the outcome, the id of the call that it concerns, and the exceeded limit if there is one.
local function submit()
  if read_field(key('call', call_id), 'state') then
    return 'known', call_id
  end
  -- If the epoch has changed since an unanswered attempt, the call may have run and its record have been
  -- lost.
  local may_have_run = unanswered_epoch and unanswered_epoch ~= current_epoch()
  if now > not_after and not may_have_run then
    return 'late', call_id -- Redis was stalled, and the caller may have been told that the call failed
  end
  local lineage = read_lineage(session_key)
  if not lineage then
    return 'no_session', call_id
  end
  local root, caller = lineage[#lineage].key, read_fields(key('session', session_key), 'profile', 'name')
  if idempotency_key then
    local outcome, earlier_id = find_earlier_call()
    if outcome then
      return outcome, earlier_id
    end
  end
  refuse_if_full()
  local call = store_call(root, caller)
  renew_lineage(lineage)
  write_with_ttl('LPUSH', key('recent'), RESULT_TTL, call_id)
  redis.call('LTRIM', key('recent'), 0, MAX_RECENT_CALLS - 1)

  local will_run = not (refusal_outline or may_have_run)
  local has_to_wait = will_run and must_wait(call)
  local exceeded = not may_have_run and exceeded_budget(call)
  if will_run and not exceeded then
    exceeded = exceeded_call_limit(call, has_to_wait)
  end
  if exceeded then
    release_idempotency_key(call_id)
    end_call(call_id, 'error', 'overloaded', exceeded)
    return 'overloaded', call_id, exceeded
  end

  write_with_ttl('SADD', key('session', root, 'calls'), UNFINISHED_TTL, call_id)
  if is_audited_operation then
    count_call(root)
  end
  if refusal_outline then
    finish_call(call_id, read_call_to_finish(call_id), 'error', cjson.decode(refusal_outline).code,
      {outline = refusal_outline, packed = refusal_packed, audit_entry = {decision = 'deny'}})
    return 'known', call_id
  end
  if may_have_run then
    end_call(call_id, 'lost', 'broker_reset')
    return 'known', call_id
  end
  if waiter_channel then
    write_with_ttl('SADD', key('call', call_id, 'waiters'), BRIEF_TTL, waiter_channel)
  end
  accept_call(call_id, call, has_to_wait)
  return 'sent', call_id
end

local outcome, id, exceeded = submit()
local reply = {outcome, id, current_epoch(), now, exceeded and cjson.encode(exceeded) or false}
admit_pending()
return reply
