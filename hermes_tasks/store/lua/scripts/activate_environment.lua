-- Make a new environment its session's current one, unless the session has been closed or has another owner.
---@uses environments
---@param lease string
---@param environment_id string
---@param destination string
---@param checkout_json string?  A `Checkout`, unless the environment keeps nothing.
---@return The `EnvironmentRecord` as JSON, whose `is_current` says whether this succeeded, or nil.

-- Record that the session now uses the environment's files, and make them the newest copy. Return whether an
-- earlier environment of this session used the same files, and whether its last workspace is at another
-- place.
local function record_files(environment, session)
  local root, place = environment.session, environment.place
  local workspace, record_key = read_workspace(root), key('session', root)
  if not environment.persistent then
    redis.call('HSET', record_key, 'place', place, 'destination', destination, 'borrowed', 'nothing')
    return false, false
  end

  -- Files are identified as "<place> <borrowed folder>". For a session's own workspace the folder is empty.
  local files = place .. ' ' .. (environment.borrowed ~= cjson.null and environment.borrowed or '')
  local last_files = workspace.last or (session.place and session.place .. ' ' .. (session.borrowed or ''))
  local had_own_workspace = last_files and string.sub(last_files, -1) == ' '
  local has_moved = had_own_workspace and string.match(last_files, '^%S+') ~= place
  if next(workspace.copies) and not workspace.copies[place] then
    -- The session is told of this only if both copies become usable.
    redis.call('HSET', key('workspace', root), 'diverged', 1)
  end
  local newest = now / 1000
  for other_place, copy in pairs(workspace.copies) do
    copy.time = copy.time or 1 -- old, but not empty
    if other_place ~= place then
      newest = math.max(newest, copy.time + 1)
    end
  end
  local worker = read_field(key('lease', lease), 'name')
  workspace.copies[place] = {destination = destination, worker = worker, time = newest}
  write_workspace(root, workspace.copies,
    'last', files, 'profile', environment.profile, 'name', environment.name, 'environment', environment.id)
  redis.call('HDEL', record_key, 'place', 'destination', 'borrowed')
  redis.call('HDEL', key('place', place, 'work'), root) -- no earlier request may touch these files
  local had_environment = session.ended or session.environment or session.place
  return last_files == files and had_environment, has_moved
end

-- Record what the environment has been given from the snapshot store.
local function record_checkout(environment)
  local root, checkout = environment.session, cjson.decode(checkout_json)
  local record_key, head = key('workspace', root), read_head(root)
  redis.call('HSET', key('environment', environment_id), 'checkout', checkout_json)
  redis.call('HSET', record_key, 'writer', environment_id)
  if checkout.missing_since then
    redis.call('HSET', record_key, 'untold', math.floor(checkout.missing_since * 1000))
  end
  local is_known = checkout.has_read_store or head.live
  if is_known and environment.borrowed == cjson.null and head.live ~= environment.place then
    redis.call('HSET', record_key, 'live', environment.place)
    issue_generation(root, head) -- the place in the stored head no longer counts
  end
  if checkout.store and not head.head then
    redis.call('HSET', record_key, 'store', checkout.store)
  end
  if checkout.store and checkout.is_portable then
    redis.call('HSETNX', record_key, 'portable', 'empty')
  end
end

local function activate(environment, session)
  local record_key = key('session', environment.session)
  local had_files = read_field(key('workspace', environment.session), 'has_files') == environment.place
  local workspace = read_fields(key('workspace', environment.session), 'last', 'used')
  if environment.borrowed == cjson.null then
    redis.call('HDEL', key('workspace', environment.session), 'left_unsaved')
  elseif workspace.used and string.sub(workspace.last or '', -1) == ' ' then
    redis.call('HSET', key('workspace', environment.session), 'left_unsaved', 1)
  end
  local files_kept, has_moved = record_files(environment, session)
  redis.call('HSET', key('environment', environment_id), 'reason', session.ended or 'lost',
    'kept', files_kept and 1 or 0, 'moved', has_moved and 1 or 0, 'had_files', had_files and 1 or 0)
  if checkout_json then
    record_checkout(environment)
  end
  redis.call('HSET', record_key, 'environment', environment_id)
  redis.call('HDEL', record_key, 'ended')
end

local environment = read_environment(environment_id, lease)
if environment then
  local session = read_session_with_owner(environment.session,
    'token', 'place', 'borrowed', 'ended', 'environment')
  if environment.is_ours and session.token == environment.token and is_recorded_owner(lease, session) then
    activate(environment, session)
  end
end
return read_environment_json(environment_id, lease)
