-- A session and those that it was delegated from.

-- From the session up to its root, or nothing if one of them is gone.
local function lineage(session)
  local chain = {}
  while session do
    local member = read_fields(key('session', session), 'token', 'selections', 'parent')
    if not member.token then
      return nil
    end
    member.key = session
    table.insert(chain, member)
    session = member.parent
  end
  return chain
end

local function all_selections(chain)
  local selections = {}
  for _, member in ipairs(chain) do
    table.insert(selections, member.selections)
  end
  return table.concat(selections)
end

local function prolong(chain)
  for _, member in ipairs(chain) do
    redis.call('EXPIRE', key('session', member.key), SESSION_TTL)
    if member.parent then
      redis.call('EXPIRE', key('session', member.parent, 'children'), SESSION_TTL)
    end
  end
end
