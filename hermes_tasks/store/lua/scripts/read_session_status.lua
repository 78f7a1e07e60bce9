-- Read what a worker needs to know of a root session before it creates or attaches to the session's
-- environment.
---@uses environments
---@param lease string
---@param root string
---@param token string
---@return A `SessionStatus` as JSON.

local session = read_session_with_owner(root, 'token', 'environment', 'cwd', 'image')
return cjson.encode({
  is_open = session.token == token,
  is_ours = is_recorded_owner(lease, session) and lease_exists(lease),
  was_deleted = redis.call('EXISTS', key('deleted', root)) == 1,
  cwd = session.cwd or nil,
  image = session.image or nil,
  environment = session.environment and read_environment(session.environment, lease) or nil,
})
