-- Read a proposal.
---@param proposal_id string
---@return {session's key, profile, tool, arguments, the id of the call that applied it}. The reply is nil if
--     the proposal has expired, or if it was not applied before its session was closed.

local proposal = read_fields(key('proposal', proposal_id),
  'member', 'token', 'profile', 'tool', 'arguments', 'applied')
local is_open = proposal.member and read_field(key('session', proposal.member), 'token') == proposal.token
if not (is_open or proposal.applied) then
  return false
end
return {proposal.member, proposal.profile, proposal.tool, proposal.arguments, proposal.applied}
