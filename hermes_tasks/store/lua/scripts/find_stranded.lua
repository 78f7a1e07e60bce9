-- uses: placement
-- Gives those of the sessions whose files no live worker reaches.
local outlooks, reached, stranded = {}, {}, {}

for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '(' .. now, '+inf')) do
  for _, served in pairs(cjson.decode(redis.call('HGET', key('lease', lease), 'profiles') or '{}')) do
    reached[served.place] = true
  end
end

-- Of a workspace that a worker has reported, the session and profile are unknown until it is opened.
local function unreached_copy(name, workspace, profile)
  if profile then
    outlooks[profile] = outlooks[profile] or read_fleet_view(profile)
    local copy = locate(name, outlooks[profile])
    return (copy.place and not reached[copy.place] or copy.wait == 'unknown' and not copy.place) and copy
  end
  local found
  for place, copy in pairs(workspace.copies) do
    if reached[place] then
      return nil
    end
    found = copy
  end
  return (retention_end(name) or 0) > now and found
end

local function examine(name)
  local workspace, session = read_workspace(name), read_fields(key('session', name), 'profile', 'name')
  local profile = session.profile or workspace.profile
  local copy = unreached_copy(name, workspace, profile)
  if copy then
    table.insert(stranded, cjson.encode({
      session = session.name or workspace.name or cjson.null, profile = profile or cjson.null,
      worker = copy.worker or cjson.null, workspace = name,
    }))
  end
end

for index = 2, #ARGV do
  skip_newer_format(examine, ARGV[index])
end
return stranded
