-- Grants: approvals of a rule that last for a session or for a whole profile.
--
-- A session's grant is stored under the session's token, so it ends when the session is closed.

-- `token` is empty for a profile's grant.
local function grant_id(profile, token, rule)
  return string.sub(redis.sha1hex(profile .. ' ' .. token .. ' ' .. rule), 1, 20)
end

local function read_grant(id)
  local stored = redis.call('HGET', key('grants'), id)
  local grant = stored and cjson.decode(stored)
  if grant and grant.format > FORMAT then
    error({err = 'NEWER ' .. key('grants', id) .. ' ' .. grant.format})
  end
  return grant
end

local function remove_grant_if_ended(id)
  local grant = read_grant(id)
  if grant and grant.member and read_field(key('session', grant.member), 'token') ~= grant.token then
    redis.call('HDEL', key('grants'), id)
  end
end

-- If every rule has a grant, for the profile or for a session in `lineage`, return the approver of the last
-- rule's grant. Otherwise return nil.
local function find_grant_approver(rules, profile, lineage)
  local grant
  for _, rule in ipairs(rules) do
    grant = read_grant(grant_id(profile, '', rule))
    for _, session in ipairs(lineage) do
      grant = grant or read_grant(grant_id(profile, session.token, rule))
    end
    if not grant then
      return nil
    end
  end
  return grant and grant.approver
end

-- Grant a rule to one session, or without `session_key` to the whole profile.
local function add_grant(rule, profile, approver, session_key)
  local session = session_key and read_fields(key('session', session_key), 'token', 'name') or {}
  for _, id in ipairs(redis.call('HRANDFIELD', key('grants'), 3)) do -- so that ended grants cannot pile up
    skip_newer_format(remove_grant_if_ended, id)
  end
  local id = grant_id(profile, session.token or '', rule)
  write_with_ttl('HSET', key('grants'), SESSION_TTL, id, cjson.encode({
    format = FORMAT, id = id, profile = profile, rule = rule, approver = approver, time = now / 1000,
    member = session_key, token = session.token, session = session.name,
  }))
end
