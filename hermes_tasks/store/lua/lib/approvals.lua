-- uses: admission
-- Approval requests. While one is open, or a gateway runs a tool, the call gives up its place among those that count
-- as concurrent.

local MOST_STEPPING_ASIDE = 1000 -- of a profile's calls, each of which still holds a thread
local ERRAND_TTL = 120 -- renewed at each step

local function suspend_call(id, parent, call)
  write_with_ttl('SADD', key('call', parent, 'asking'), UNFINISHED_TTL, id)
  write_with_ttl('SADD', key('profile', call.profile, 'asking'), UNFINISHED_TTL, id)
  redis.call('HSET', key('call', parent), 'has_asked', 1)
  if redis.call('SCARD', key('profile', call.profile, 'asking')) <= MOST_STEPPING_ASIDE then
    for _, scope in ipairs(scopes_of(call)) do
      redis.call('SREM', scope.name .. ':admitted', parent)
    end
    request_slot(call)
  end
end

local function resume_call(id, parent)
  local call = read_fields(key('call', parent), 'session', 'profile')
  if redis.call('SREM', key('call', parent, 'asking'), id) == 0 then
    return
  end
  redis.call('SREM', key('profile', call.profile, 'asking'), id)
  if redis.call('EXISTS', key('call', parent, 'asking')) == 0 then
    for _, scope in ipairs(scopes_of(call)) do
      write_with_ttl('SADD', scope.name .. ':admitted', UNFINISHED_TTL, parent)
    end
  end
end

local function open_request(id, parent, call, request, ...)
  write_with_ttl('HSET', key('approval', id), UNFINISHED_TTL, 'format', FORMAT, 'call', parent, 'member', call.member,
    'request', request, ...)
  write_with_ttl('ZADD', key('approvals'), UNFINISHED_TTL, read_field(key('approval', id), 'deadline'), id)
  charge(call, 'approval:' .. id, RECORD_BYTES + allocated(#request), UNFINISHED_TTL)
  suspend_call(id, parent, call)
  notify(key('approvals', 'watchers'), key('approvals'))
end

local function settle_request(id, choice, approver)
  local parent = read_field(key('approval', id), 'call')
  write_with_ttl('HSET', key('approval', id), RESULT_TTL, 'choice', choice)
  if approver then
    redis.call('HSET', key('approval', id), 'approver', approver)
  end
  redis.call('HDEL', key('approval', id), 'request')
  charge(read_fields(key('call', parent), 'session', 'profile'), 'approval:' .. id, RECORD_BYTES, RESULT_TTL)
  redis.call('ZREM', key('approvals'), id)
  emit(key('call', parent, 'events'), UNFINISHED_TTL, 'approval_answered',
    cjson.encode({call_id = id, request_id = id, choice = choice, approver = approver}))
  resume_call(id, parent)
end

local function withdraw_requests(parent)
  for _, id in ipairs(redis.call('SMEMBERS', key('call', parent, 'asking'))) do
    if redis.call('HEXISTS', key('approval', id), 'request') == 1 then
      settle_request(id, 'withdrawn')
    else
      resume_call(id, parent)
    end
  end
end
