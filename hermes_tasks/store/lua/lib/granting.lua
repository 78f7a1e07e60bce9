-- Applies a new grant to the calls that already await approval. A nested call's worker does that itself.
---@uses session_tree, grants, approvals

local function settle_if_granted(id)
  local request = read_fields(key('approval', id), 'member', 'rules', 'choice', 'deadline')
  local is_open = request.rules and not request.choice and now < tonumber(request.deadline)
  local profile = is_open and read_field(key('call', id), 'profile')
  local lineage = profile and read_lineage(request.member)
  local granted_by = lineage and find_grant_approver(cjson.decode(request.rules), profile, lineage)
  if granted_by then
    settle_request(id, 'granted', granted_by)
  end
end

-- Check some of the requests that a new grant may cover. Heartbeats do the rest, since there may be too many
-- for one script.
local function settle_granted_requests()
  local MAX_REQUESTS = 200
  for _, id in ipairs(redis.call('SPOP', key('approvals', 'unchecked'), MAX_REQUESTS)) do
    skip_newer_format(settle_if_granted, id)
  end
end

-- Settle the requests that grants now cover, among the awaiting calls of a session or a profile.
local function apply_new_grants(level)
  local unchecked = key('approvals', 'unchecked')
  write_with_ttl('SUNIONSTORE', unchecked, UNFINISHED_TTL, unchecked, level.prefix .. ':awaiting')
  settle_granted_requests()
end
