-- Grants. A session's is held under its token, so it ends when the session is closed.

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

local function drop_if_ended(id)
  local grant = read_grant(id)
  if grant and grant.member and read_field(key('session', grant.member), 'token') ~= grant.token then
    redis.call('HDEL', key('grants'), id)
  end
end

-- Who gave one of the grants, if each of the rules has one: for the profile, the session or an ancestor of it.
local function find_grant_approver(rules, profile, chain)
  local grant
  for _, rule in ipairs(rules) do
    grant = read_grant(grant_id(profile, '', rule))
    for _, member in ipairs(chain) do
      grant = grant or read_grant(grant_id(profile, member.token, rule))
    end
    if not grant then
      return nil
    end
  end
  return grant and grant.approver
end

-- Without `member` it is for the whole profile.
local function add_grant(rule, profile, approver, member)
  local session = member and read_fields(key('session', member), 'token', 'name') or {}
  for _, id in ipairs(redis.call('HRANDFIELD', key('grants'), 3)) do -- so that ended ones cannot pile up
    skip_newer_format(drop_if_ended, id)
  end
  local id = grant_id(profile, session.token or '', rule)
  write_with_ttl('HSET', key('grants'), SESSION_TTL, id, cjson.encode({
    format = FORMAT, id = id, profile = profile, rule = rule, approver = approver, time = now / 1000,
    member = member, token = session.token, session = session.name,
  }))
end
