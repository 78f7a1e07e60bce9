-- Gives nothing for one that has expired, or that has not been applied and whose session has been closed.
local proposal = read_fields(key('proposal', ARGV[2]), 'member', 'token', 'profile', 'tool', 'arguments', 'applied')
local is_open = proposal.member and read_field(key('session', proposal.member), 'token') == proposal.token
if not (is_open or proposal.applied) then
  return false
end
return {proposal.member, proposal.profile, proposal.tool, proposal.arguments, proposal.applied}
