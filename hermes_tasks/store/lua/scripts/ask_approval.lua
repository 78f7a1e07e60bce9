-- Check the grants, and open, poll or withdraw an approval request. This is safe to repeat.
---@uses session_tree, grants, approvals, reports
---@param parent_id string  The top-level call.
---@param lease string
---@param attempt string  Identifies the worker's claim of that call.
---@param request_id string  The id of the call that needs the approval, which may be the top-level call.
---@param rules string  The rules that ask for it, as a JSON list. A stored request keeps its own.
---@param request string?  The request as JSON. Without it, no request is opened.
---@param binding string?  What the answer is bound to. It is stored with the request, and returned with it.
---@param hand_back string?  A `HandBack` as JSON, to hand the top-level call back along with its request.
---@param timeout_ms number
---@param withdraw boolean
---@return {choice, approver, the session's current selections, the binding, milliseconds until the deadline,
--     milliseconds for which the request has been open}. Besides an approver's choice, there are 'granted',
--     'timeout', 'withdrawn', 'waiting', 'handed_back', and 'unasked' if no request exists or was opened. If
--     the session has no room for the request, the reply is {'overloaded', the exceeded limit as JSON}. A
--     nested call gets 'unknown' if its program has been orphaned or taken over.

local request_key, parent_key = key('approval', request_id), key('call', parent_id)

-- Make everything that the call needs outlast the request, however long the call has been running.
local function renew_call(parent, lineage)
  local names = {
    parent_key, parent_key .. ':audited', key('session', parent.session, 'calls'),
    key('lease', lease, 'calls'), parent.idempotency or nil,
  }
  for _, level in ipairs(call_levels(parent)) do
    table.insert(names, level.prefix .. ':admitted')
    table.insert(names, level.prefix .. ':large')
  end
  for _, name in ipairs(names) do
    redis.call('EXPIRE', name, UNFINISHED_TTL)
  end
  renew_lineage(lineage)
end

local function store_request(parent, lineage)
  local session_keys, deadline = {}, now + timeout_ms
  for _, session in ipairs(lineage) do
    table.insert(session_keys, session.key)
  end
  write_with_ttl('HSET', request_key, UNFINISHED_TTL, 'format', FORMAT, 'call', parent_id,
    'member', parent.member, 'members', table.concat(session_keys, ' '), 'request', request, 'rules', rules,
    'binding', binding, 'opened', now, 'deadline', deadline)
  write_with_ttl('ZADD', key('approvals'), UNFINISHED_TTL, deadline, request_id)
  local request_bytes = RECORD_BYTES + allocated_bytes(#request)
  charge(parent, 'approval:' .. request_id, request_bytes + #binding + #(hand_back or ''), UNFINISHED_TTL)
  parent.event_bytes = (tonumber(parent.event_bytes) or 0) + request_bytes
  redis.call('HSET', parent_key, 'event_bytes', parent.event_bytes)
  charge(parent, 'call:' .. parent_id, parent.event_bytes, UNFINISHED_TTL)
  emit_event(parent_key .. ':events', UNFINISHED_TTL, 'approval_requested',
    string.format('{"call_id":"%s","request_id":"%s","request":%s}', request_id, request_id, request))
  notify(key('approvals', 'watchers'), key('approvals'))
end

-- Open the request. Return a reply, unless the call now waits in its worker.
local function open_request(parent, lineage)
  local exceeded = exceeded_ceiling(parent)
  if exceeded then
    return {'overloaded', cjson.encode(exceeded)}
  end
  store_request(parent, lineage)
  renew_call(parent, lineage)
  if not hand_back then
    suspend_call(request_id, parent_id, parent)
    return nil
  end
  redis.call('HSET', request_key, 'attempt', attempt)
  local environment_id = cjson.decode(hand_back).environment
  if environment_id ~= '' then
    write_with_ttl('SADD', key('environment', environment_id, 'awaiting'), UNFINISHED_TTL, parent_id)
  end
  hand_back_call(parent_id, parent, hand_back)
  return {'handed_back'}
end

local function ask()
  local stored = read_fields(request_key, 'choice', 'deadline', 'rules', 'attempt')
  -- The worker missed the reply. By now it may even have claimed the call again, under the same lease.
  if stored.attempt == attempt then
    return {'handed_back'}
  end
  local parent = read_fields(parent_key,
    'state', 'lease', 'session', 'member', 'profile', 'cancel', 'event_bytes', 'idempotency')
  -- The program goes on under another worker, so this one must give it no answer. A heartbeat will stop it.
  if request_id ~= parent_id and parent.state == 'running' and parent.lease ~= lease then
    return {'unknown'}
  end
  local is_wanted = parent.state == 'running' and parent.lease == lease and not parent.cancel
  local lineage = is_wanted and read_lineage(parent.member)
  if not lineage then
    return {'withdrawn'}
  end
  local granted_by = not stored.choice
    and find_grant_approver(cjson.decode(stored.rules or rules), parent.profile, lineage)
  if not stored.deadline then -- no request has been opened
    if granted_by then
      return {'granted', granted_by, join_selections(lineage)}
    end
    if not request or withdraw then
      return {'unasked', '', join_selections(lineage)}
    end
    local reply = open_request(parent, lineage)
    if reply then
      return reply
    end
  elseif granted_by then
    settle_request(request_id, 'granted', granted_by)
  elseif not stored.choice and withdraw then
    settle_request(request_id, 'withdrawn')
  else
    time_out_request(request_id)
  end
  local answer = read_fields(request_key, 'choice', 'approver', 'binding', 'deadline', 'opened', 'settled')
  if answer.choice then -- from now on the call may have started, which a takeover must know
    redis.call('HSETNX', request_key, 'is_read', 1)
  end
  return {
    answer.choice or 'waiting', answer.approver or '', join_selections(lineage), answer.binding,
    answer.deadline - now, (answer.settled or now) - answer.opened,
  }
end

local reply = ask()
admit_pending()
return reply
