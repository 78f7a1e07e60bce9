-- Answer an approval request, store any grants that the answer gives, and let the call go on.
---@uses granting, finish
---@param request_id string
---@param choice string  once, session, always, deny or timeout.
---@param approver string
---@return 1 for the first answer, 0 for an answer that is too late, or nil if there is no such request.

local function grant(rules, parent)
  local is_for_session = choice == 'session'
  for _, rule in ipairs(rules) do
    add_grant(rule, parent.profile, approver, is_for_session and parent.member or nil)
  end
  apply_new_grants(is_for_session and session_level(parent) or profile_level(parent.profile))
end

local function answer()
  local request = read_fields(key('approval', request_id), 'call', 'choice', 'deadline', 'rules')
  if not request.call then
    return false
  end
  local parent = read_fields(key('call', request.call), 'state', 'lease', 'session', 'member', 'profile')
  if parent.state == 'awaiting' then
    advance_awaiting_call(request.call)
    request.choice = read_field(key('approval', request_id), 'choice')
  elseif parent.state ~= 'running' then
    return 0
  end
  if request.choice or now >= tonumber(request.deadline) then
    return 0
  end
  settle_request(request_id, choice, approver ~= '' and approver or nil)
  if choice == 'session' or choice == 'always' then
    grant(cjson.decode(request.rules), parent)
  end
  local worker_channel = parent.lease and read_field(key('lease', parent.lease), 'queue')
  if worker_channel then
    redis.call('PUBLISH', worker_channel, request.call .. ' answered')
  end
  return 1
end

local reply = answer()
admit_pending()
return reply
