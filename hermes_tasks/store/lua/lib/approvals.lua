-- Approval requests, and the suspension of a call that waits for an approval or for a gateway tool.
--
-- A suspended call frees its slots, so that calls which wait for a person do not hold up the others. `id` is
-- the id of the call that waits, which may be a nested call. `parent_id` is that of its top-level call.
---@uses admission

local function suspend_call(id, parent_id, parent)
  -- A suspended call still holds a worker's thread, so past this many in a profile it keeps its slots.
  local MAX_SUSPENDED_CALLS = 1000
  write_with_ttl('SADD', key('call', parent_id, 'asking'), UNFINISHED_TTL, id)
  write_with_ttl('SADD', key('profile', parent.profile, 'asking'), UNFINISHED_TTL, id)
  redis.call('HSET', key('call', parent_id), 'has_asked', 1)
  if redis.call('SCARD', key('profile', parent.profile, 'asking')) <= MAX_SUSPENDED_CALLS then
    for _, level in ipairs(call_levels(parent)) do
      redis.call('SREM', level.prefix .. ':admitted', parent_id)
    end
    request_slot(parent)
  end
end

-- End one wait. After its last, the top-level call takes its slots back, even if that exceeds the limits.
local function resume_call(id, parent_id)
  local parent = read_fields(key('call', parent_id), 'session', 'profile')
  if redis.call('SREM', key('call', parent_id, 'asking'), id) == 0 then
    return
  end
  redis.call('SREM', key('profile', parent.profile, 'asking'), id)
  if redis.call('EXISTS', key('call', parent_id, 'asking')) == 0 then
    for _, level in ipairs(call_levels(parent)) do
      write_with_ttl('SADD', level.prefix .. ':admitted', UNFINISHED_TTL, parent_id)
    end
  end
end

-- Store a request, suspend its call and notify the approvers. `...` are more fields, with the `deadline`.
local function open_request(id, parent_id, parent, request, ...)
  local request_key = key('approval', id)
  write_with_ttl('HSET', request_key, UNFINISHED_TTL, 'format', FORMAT, 'call', parent_id,
    'member', parent.member, 'request', request, ...)
  write_with_ttl('ZADD', key('approvals'), UNFINISHED_TTL, read_field(request_key, 'deadline'), id)
  charge(parent, 'approval:' .. id, RECORD_BYTES + allocated_bytes(#request), UNFINISHED_TTL)
  suspend_call(id, parent_id, parent)
  notify(key('approvals', 'watchers'), key('approvals'))
end

-- Record how a request ended, and resume its call.
local function settle_request(id, choice, approver)
  local request_key = key('approval', id)
  local parent_id = read_field(request_key, 'call')
  write_with_ttl('HSET', request_key, RESULT_TTL, 'choice', choice)
  if approver then
    redis.call('HSET', request_key, 'approver', approver)
  end
  redis.call('HDEL', request_key, 'request')
  local account = read_fields(key('call', parent_id), 'session', 'profile')
  charge(account, 'approval:' .. id, RECORD_BYTES, RESULT_TTL)
  redis.call('ZREM', key('approvals'), id)
  emit_event(key('call', parent_id, 'events'), UNFINISHED_TTL, 'approval_answered',
    cjson.encode({call_id = id, request_id = id, choice = choice, approver = approver}))
  resume_call(id, parent_id)
end

-- End every wait of a top-level call: its open approval requests and its gateway calls.
local function withdraw_requests(parent_id)
  for _, id in ipairs(redis.call('SMEMBERS', key('call', parent_id, 'asking'))) do
    if redis.call('HEXISTS', key('approval', id), 'request') == 1 then
      settle_request(id, 'withdrawn')
    else
      resume_call(id, parent_id)
    end
  end
end
