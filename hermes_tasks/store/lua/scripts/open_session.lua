-- Create a session, or add tool selections to an open one, which can only narrow its scope.
---@uses session_tree, epoch, migration, summaries
---@param session_key string
---@param profile string
---@param name string  The session's id, shortened for messages.
---@param whole_id string  As JSON.
---@param parent string?  The parent's key.
---@param token string  For a new session. It tells the session from earlier ones of the same name.
---@param secret string  For a new root. A worker needs it to attach to the session's guest.
---@param cwd string?
---@param image string?
---@param env string?  A root's environment variables, as JSON. They replace any earlier ones.
---@param labels string?  A root's labels, as JSON. They replace any earlier ones.
---@param must_exist boolean  Do nothing unless the root is open, or closed and still kept.
---@param is_provisional boolean  If this opens a closed root, the next ordinary opening counts as its first.
--     See close_provisional_session.lua.
---@param selections string[]  Each as JSON. The first is the session's own.
---@param resumed_selection string  The first selection, marked as that of a session that was already open.
---@param is_restoring boolean  True if a client had the session open before, and is only making sure that it
--     exists. That must not undo what another process has asked for since.
---@return {token, the lineage's selections, cwd, image, env, epoch, Redis's time, the digest of the
--     gateway tools, labels}. The reply is nil if the parent has been closed, 'unknown' if the root must exist
--     and does not, and 'older' while a worker of an earlier format is alive.

local record_key = key('session', session_key)

local function create_record()
  refuse_if_full()
  if not parent then
    if not session_exists(session_key) then -- it inherits nothing from an expired session of the same name
      remove_summary(session_key)
    end
    remove_expired_summaries(2) -- more than it adds, so that they do not pile up in a fleet without beat
  end
  redis.call('HSET', record_key, 'format', FORMAT, 'profile', profile, 'name', name, 'token', token)
  if parent then
    redis.call('HSET', record_key, 'parent', parent)
  else
    redis.call('HSET', record_key, 'secret', secret)
    local notice = read_field(key('workspace', session_key), 'restored') -- see record_restore.lua
    if notice then
      redis.call('HSET', record_key, 'restored', notice)
    end
  end
  if is_restoring then -- so that its next result has a notice that the environment is new
    redis.call('HSET', record_key, 'seen', 'forgotten')
  end
end

local function add_selections(is_new)
  local stored = read_field(record_key, 'selections') or '\n'
  local function is_stored(selection)
    return string.find(stored, '\n' .. selection .. '\n', 1, true)
  end
  local added = selections
  if not is_new and not is_restoring and not is_stored(selections[1]) then
    added = {resumed_selection}
  end
  for _, selection in ipairs(added) do
    if not is_stored(selection) then
      stored = stored .. selection .. '\n'
    end
  end
  redis.call('HSET', record_key, 'selections', stored)
end

if has_older_worker() then
  return 'older'
end
if parent and not read_lineage(parent) then
  return false
end
if must_exist and not session_exists(session_key) then
  return 'unknown'
end
local is_new = not read_field(record_key, 'token')
if is_new then
  create_record()
end
if is_new and is_provisional then
  redis.call('HSET', record_key, 'provisional', 1)
elseif not is_provisional and redis.call('HDEL', record_key, 'provisional') == 1 then
  redis.call('HDEL', record_key, 'selections')
  is_new = true
end
if parent then
  redis.call('SADD', key('session', parent, 'children'), session_key)
end
if is_new or not is_restoring then
  if cwd then
    redis.call('HSET', record_key, 'cwd', cwd)
  end
  if image then
    redis.call('HSET', record_key, 'image', image)
  end
  if env then
    redis.call('HSET', record_key, 'env', env)
  end
end
add_selections(is_new)
local lineage = read_lineage(session_key)
renew_lineage(lineage)
if not parent then
  create_summary(session_key, profile, whole_id)
  if labels then
    set_labels(session_key, labels, is_restoring)
  end
end
local overrides = read_fields(record_key, 'cwd', 'image', 'env')
return {lineage[1].token, join_selections(lineage), overrides.cwd, overrides.image, overrides.env,
  current_epoch(), now, read_field(key('session', lineage[#lineage].key), 'gateway_digest'),
  read_field(key('summary', session_key), 'labels')}
