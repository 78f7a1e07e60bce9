-- Answer an approval request, store any grants that the answer gives, and tell the call's worker.
---@uses grants, approvals
---@param request_id string
---@param choice string  once, session, always, deny or timeout.
---@param approver string
---@return 1 for the first answer, 0 for an answer that is too late, or nil if there is no such request.

local function answer()
  local request = read_fields(key('approval', request_id), 'call', 'choice', 'deadline', 'rules')
  if not request.call then
    return false
  end
  local parent = read_fields(key('call', request.call), 'state', 'lease', 'member', 'profile')
  if request.choice or now >= tonumber(request.deadline) or parent.state ~= 'running' then
    return 0
  end
  if choice == 'session' or choice == 'always' then
    for _, rule in ipairs(cjson.decode(request.rules)) do
      add_grant(rule, parent.profile, approver, choice == 'session' and parent.member or nil)
    end
  end
  settle_request(request_id, choice, approver ~= '' and approver or nil)
  local worker_channel = read_field(key('lease', parent.lease), 'queue')
  if worker_channel then
    redis.call('PUBLISH', worker_channel, request.call .. ' answered')
  end
  return 1
end

local reply = answer()
admit_pending()
return reply
