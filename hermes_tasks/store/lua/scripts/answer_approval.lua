-- uses: grants approvals
-- Gives 1 for the first answer, 0 for one that is too late, and nothing if there is no such request.
local id, choice, approver = unpack(ARGV, 2)

local asked = read_fields(key('approval', id), 'call', 'choice', 'deadline', 'rules')
if not asked.call then
  return false
end
local call = read_fields(key('call', asked.call), 'state', 'lease', 'member', 'profile')
if asked.choice or now >= tonumber(asked.deadline) or call.state ~= 'running' then
  return 0
end
if choice == 'session' or choice == 'always' then
  for _, rule in ipairs(cjson.decode(asked.rules)) do
    add_grant(rule, call.profile, approver, choice == 'session' and call.member or nil)
  end
end
settle_request(id, choice, approver ~= '' and approver or nil)
local channel = read_field(key('lease', call.lease), 'queue')
if channel then
  redis.call('PUBLISH', channel, asked.call .. ' answered')
end
return 1
