-- Find the sessions whose files no live worker reaches.
---@uses placement
---@param roots string[]  The keys of the sessions to check.
---@return For each such session, its `session` name, `profile`, last `worker` and `workspace`, as JSON.

local reached_places, fleet_by_profile, stranded = {}, {}, {}

for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '(' .. now, '+inf')) do
  for _, served in pairs(cjson.decode(redis.call('HGET', key('lease', lease), 'profiles') or '{}')) do
    reached_places[served.place] = true
  end
end

-- Return the copy that the session needs, if it is out of reach.
local function find_unreached_copy(root, profile)
  fleet_by_profile[profile] = fleet_by_profile[profile] or read_fleet_view(profile)
  local files = locate_files(root, fleet_by_profile[profile])
  if files.place then
    return not reached_places[files.place] and files
  end
  return files.wait == 'unknown' and files
end

-- The same for a workspace that a worker has reported and nobody has opened since, whose profile is unknown.
local function find_unreached_copy_without_profile(root, workspace)
  local unreached
  for place, copy in pairs(workspace.copies) do
    if reached_places[place] then
      return nil
    end
    unreached = copy
  end
  return (read_retention_end(root) or 0) > now and unreached
end

local function check_session(root)
  local workspace, session = read_workspace(root), read_fields(key('session', root), 'profile', 'name')
  local profile = session.profile or workspace.profile
  local copy
  if profile then
    copy = find_unreached_copy(root, profile)
  else
    copy = find_unreached_copy_without_profile(root, workspace)
  end
  if copy then
    table.insert(stranded, cjson.encode({
      session = session.name or workspace.name or cjson.null, profile = profile or cjson.null,
      worker = copy.worker or cjson.null, workspace = root,
    }))
  end
end

for _, root in ipairs(roots) do
  skip_newer_format(check_session, root)
end
return stranded
