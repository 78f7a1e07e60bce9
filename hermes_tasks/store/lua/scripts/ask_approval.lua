-- uses: session_tree grants approvals reports
-- A worker's one step towards an approval, safe to repeat. Gives the answer, or `waiting`, or `unasked` if there is
-- no request and it was given none to make. With each comes the session's scope as it is now.
-- Gives `overloaded` and the limit if the session has no room for the request.
local parent, lease, id, rules, request, timeout, withdraws = unpack(ARGV, 2)
local record = key('approval', id)

local call = read_fields(key('call', parent), 'state', 'lease', 'session', 'member', 'profile', 'cancel', 'event_bytes')
local chain = call.state == 'running' and call.lease == lease and not call.cancel and lineage(call.member)
if not chain then
  return {'withdrawn', '', ''}
end
local asked = read_fields(record, 'choice', 'deadline')
local granter = not asked.choice and find_grant_approver(cjson.decode(rules), call.profile, chain)
if not asked.deadline and (granter or request == '' or withdraws == '1') then
  return {granter and 'granted' or 'unasked', granter or '', all_selections(chain)}
end

if not asked.deadline then
  local members, past = {}, exceeded_ceiling(call)
  if past then
    return {'overloaded', cjson.encode(past), ''}
  end
  for _, member in ipairs(chain) do
    table.insert(members, member.key)
  end
  open_request(id, parent, call, request, 'rules', rules, 'members', table.concat(members, ' '), 'deadline', now + timeout)
  count_event(parent, call, RECORD_BYTES + allocated(#request))
  redis.call('HSET', key('call', parent), 'event_bytes', call.event_bytes)
  emit(key('call', parent, 'events'), UNFINISHED_TTL, 'approval_requested',
    string.format('{"call_id":"%s","request_id":"%s","request":%s}', id, id, request))
elseif granter then
  settle_request(id, 'granted', granter)
elseif not asked.choice and (withdraws == '1' or now >= tonumber(asked.deadline)) then
  settle_request(id, withdraws == '1' and 'withdrawn' or 'timeout')
end
local answer = read_fields(record, 'choice', 'approver')
return {answer.choice or 'waiting', answer.approver or '', all_selections(chain)}
