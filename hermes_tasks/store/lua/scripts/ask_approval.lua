-- Check the grants, and open, poll or withdraw an approval request. This is safe to repeat.
---@uses session_tree, grants, approvals, reports
---@param parent_id string  The top-level call.
---@param lease string
---@param request_id string  The id of the call that needs the approval, which may be the top-level call.
---@param rules string  The rules that ask for it, as a JSON list.
---@param request string?  The request as JSON. Without it, no request is opened.
---@param timeout_ms number
---@param withdraw boolean
---@return {choice, approver, the session's current selections}. Besides an approver's choice, there are
--     'granted', 'timeout', 'withdrawn', 'waiting', and 'unasked' if no request exists or was opened. If the
--     session has no room for the request, the reply is {'overloaded', the exceeded limit as JSON}.

local request_key = key('approval', request_id)

local function store_request(parent, lineage)
  local session_keys = {}
  for _, session in ipairs(lineage) do
    table.insert(session_keys, session.key)
  end
  open_request(request_id, parent_id, parent, request,
    'rules', rules, 'members', table.concat(session_keys, ' '), 'deadline', now + timeout_ms)
  count_event(parent_id, parent, RECORD_BYTES + allocated_bytes(#request))
  redis.call('HSET', key('call', parent_id), 'event_bytes', parent.event_bytes)
  emit_event(key('call', parent_id, 'events'), UNFINISHED_TTL, 'approval_requested',
    string.format('{"call_id":"%s","request_id":"%s","request":%s}', request_id, request_id, request))
end

local function ask()
  local parent = read_fields(key('call', parent_id),
    'state', 'lease', 'session', 'member', 'profile', 'cancel', 'event_bytes')
  local is_wanted = parent.state == 'running' and parent.lease == lease and not parent.cancel
  local lineage = is_wanted and read_lineage(parent.member)
  if not lineage then
    return {'withdrawn', '', ''}
  end
  local stored = read_fields(request_key, 'choice', 'deadline')
  local granted_by = not stored.choice and find_grant_approver(cjson.decode(rules), parent.profile, lineage)
  if not stored.deadline then -- no request has been opened
    if granted_by then
      return {'granted', granted_by, join_selections(lineage)}
    end
    if not request or withdraw then
      return {'unasked', '', join_selections(lineage)}
    end
    local exceeded = exceeded_ceiling(parent)
    if exceeded then
      return {'overloaded', cjson.encode(exceeded)}
    end
    store_request(parent, lineage)
  elseif granted_by then
    settle_request(request_id, 'granted', granted_by)
  elseif not stored.choice and withdraw then
    settle_request(request_id, 'withdrawn')
  elseif not stored.choice and now >= tonumber(stored.deadline) then
    settle_request(request_id, 'timeout')
  end
  local answer = read_fields(request_key, 'choice', 'approver')
  return {answer.choice or 'waiting', answer.approver or '', join_selections(lineage)}
end

local reply = ask()
admit_pending()
return reply
