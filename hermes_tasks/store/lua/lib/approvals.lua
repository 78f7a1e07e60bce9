-- Approval requests, and the suspension of a running call that waits for an approval or for a gateway tool.
--
-- A suspended call frees its slots, so that calls which wait for a person do not hold up the others. `id` is
-- the id of the call that waits, and `parent_id` is that of its top-level call. A top-level call that needs
-- an approval itself is not suspended but handed back: see lib/awaiting.lua.
---@uses awaiting

local function suspend_call(id, parent_id, parent)
  -- A suspended call still holds a worker's thread, so past this many in a profile it keeps its slots.
  local MAX_SUSPENDED_CALLS = 1000
  write_with_ttl('SADD', key('call', parent_id, 'asking'), UNFINISHED_TTL, id)
  write_with_ttl('SADD', key('profile', parent.profile, 'asking'), UNFINISHED_TTL, id)
  redis.call('HSET', key('call', parent_id), 'has_asked', 1)
  if redis.call('SCARD', key('profile', parent.profile, 'asking')) <= MAX_SUSPENDED_CALLS then
    vacate_slots(parent_id, parent)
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

-- Record how a request ended, and let its call go on.
local function settle_request(id, choice, approver)
  local request_key = key('approval', id)
  local parent_id = read_field(request_key, 'call')
  local parent = read_fields(key('call', parent_id), 'state', 'session', 'profile')
  -- A call that was handed back reads the answer only after it has waited for a worker.
  local ttl = parent.state == 'awaiting' and UNFINISHED_TTL or RESULT_TTL
  write_with_ttl('HSET', request_key, ttl, 'choice', choice, 'settled', now)
  if approver then
    redis.call('HSET', request_key, 'approver', approver)
  end
  redis.call('HDEL', request_key, 'request')
  redis.call('ZREM', key('approvals'), id)
  charge(parent, 'approval:' .. id, RECORD_BYTES + redis.call('HSTRLEN', request_key, 'binding'), ttl)
  emit_event(key('call', parent_id, 'events'), UNFINISHED_TTL, 'approval_answered',
    cjson.encode({call_id = id, request_id = id, choice = choice, approver = approver}))
  if parent.state ~= 'awaiting' then
    resume_call(id, parent_id)
  elseif stop_awaiting(id, parent) and choice ~= 'withdrawn' then
    requeue_call(id, choice == 'granted') -- one grant can release thousands of calls
  end
end

-- Settle a request as unanswered if it is past its deadline.
local function time_out_request(id)
  local request = read_fields(key('approval', id), 'call', 'choice', 'deadline')
  if not request.call or request.choice or redis.call('EXISTS', key('call', request.call)) == 0 then
    redis.call('ZREM', key('approvals'), id)
  elseif now >= tonumber(request.deadline) then
    settle_request(id, 'timeout')
  end
end

-- Return the ids of the nested calls that have a request whose answer no worker has read, even if it has one.
local function list_unapproved_calls(parent_id)
  local ids, starts = {}, redis.call('HGETALL', key('call', parent_id, 'audited'))
  for index = 1, #starts, 2 do
    local id, has_ended = starts[index], starts[index + 1] == ''
    local request = id ~= parent_id and not has_ended and read_fields(key('approval', id), 'call', 'is_read')
    if request and request.call and not request.is_read then
      table.insert(ids, id)
    end
  end
  return ids
end

-- End every wait of a top-level call: its open approval requests and its gateway calls.
local function withdraw_requests(parent_id)
  local function withdraw(id)
    if redis.call('HEXISTS', key('approval', id), 'request') == 1 then
      settle_request(id, 'withdrawn')
    else
      resume_call(id, parent_id)
    end
  end

  for _, id in ipairs(redis.call('SMEMBERS', key('call', parent_id, 'asking'))) do
    withdraw(id)
  end
  local parent = read_fields(key('call', parent_id), 'session', 'profile', 'handed_back')
  if parent.handed_back then
    withdraw(parent_id)
    stop_awaiting(parent_id, parent)
    local environment_id = cjson.decode(parent.handed_back).environment
    redis.call('SREM', key('environment', environment_id, 'awaiting'), parent_id)
    if redis.call('EXPIRE', key('approval', parent_id), RESULT_TTL) == 1 then
      charge(parent, 'approval:' .. parent_id, charged_bytes(parent, 'approval:' .. parent_id), RESULT_TTL)
    end
  end
end
