-- A session's lineage: the session itself, its parent, and so on up to its root.

-- Return the `key`, `token`, `selections` and `parent` of each session in the lineage, or nil if one of them
-- has been closed.
local function read_lineage(session_key)
  local lineage = {}
  while session_key do
    local session = read_fields(key('session', session_key), 'token', 'selections', 'parent')
    if not session.token then
      return nil
    end
    session.key = session_key
    table.insert(lineage, session)
    session_key = session.parent
  end
  return lineage
end

-- Return the tool selections of the whole lineage, one JSON object to a line. Together they are its scope.
local function join_selections(lineage)
  local selections = {}
  for _, session in ipairs(lineage) do
    table.insert(selections, session.selections)
  end
  return table.concat(selections)
end

local function renew_lineage(lineage)
  for _, session in ipairs(lineage) do
    redis.call('EXPIRE', key('session', session.key), SESSION_TTL)
    if session.parent then
      redis.call('EXPIRE', key('session', session.parent, 'children'), SESSION_TTL)
    end
  end
end
