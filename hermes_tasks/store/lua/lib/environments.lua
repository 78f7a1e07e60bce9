-- The records of environments.
--
-- An environment's record is written before the environment is created, and removed after it is destroyed.
-- An environment with no record is therefore an orphan. The record goes through these steps:
--
--   reserved   It exists, and counts against the profile's limit.
--   current    Its session's record points at it.
--   retired    Its session no longer points at it, and it waits to be destroyed.
--
-- Its holder is the worker that last attached to its guest. lib/ownership.lua says who may act on it.
---@uses limits, ownership, processes

-- Return an environment's spec together with its state, as the worker with `lease` sees it, or nil.
-- `EnvironmentRecord` in store/environments.py describes the fields.
local function read_environment(id, lease)
  -- `facts` is the stored name of the spec.
  local stored = read_fields(key('environment', id),
    'facts', 'holder', 'created', 'reason', 'kept', 'moved', 'had_files', 'checkout')
  if not stored.facts then
    return nil
  end
  local environment = cjson.decode(stored.facts)
  local session = read_session_with_owner(environment.session, 'token', 'environment', 'secret')
  environment.holder = stored.holder
  environment.age_seconds = (now - stored.created) / 1000
  environment.reason = stored.reason or nil
  environment.files_kept = stored.kept == '1'
  environment.has_moved = stored.moved == '1'
  environment.had_files = stored.had_files == '1'
  environment.checkout = stored.checkout and cjson.decode(stored.checkout) or nil
  environment.has_processes = redis.call('EXISTS', key('processes', id)) == 1
  environment.is_current = session.environment == id
  environment.has_awaiting_calls = redis.call('EXISTS', key('environment', id, 'awaiting')) == 1
  environment.has_orphaned_calls = has_orphaned_calls(id)
  environment.secret = session.token == environment.token and session.secret or ''
  environment.is_held = lease_exists(environment.holder)
  environment.is_ours = may_act_on_environment(lease, environment, session)
  return environment
end

-- The same as JSON, or false, for a script's reply.
local function read_environment_json(id, lease)
  local environment = read_environment(id, lease)
  return environment and cjson.encode(environment) or false
end

-- Return the key of the environments that count against the limit of this one's profile.
local function counted_environments_key(environment)
  return key('profile', environment.profile, 'environments')
end

-- Have a sweep check the environment after this many seconds.
local function schedule_environment_check(environment, seconds)
  write_with_ttl('ZADD', key('environments'), INDEX_TTL, now + math.floor(seconds * 1000), environment.id)
end

-- Return the longest time for which an environment with this spec needs its record, in seconds.
local function environment_ttl(spec)
  return spec.max_age_seconds + spec.lifetime_seconds + UNFINISHED_TTL
end

local function retire_environment(environment, reason)
  redis.call('ZREM', counted_environments_key(environment), environment.id)
  if environment.is_current then
    local session_record = key('session', environment.session)
    redis.call('HDEL', session_record, 'environment')
    redis.call('HSET', session_record, 'ended', reason)
    if not environment.persistent then
      redis.call('HDEL', session_record, 'place', 'destination')
    end
  end
end

-- Remove the record of a destroyed environment. Its background processes are lost, and the retention of its
-- workspace starts.
local function remove_environment(environment)
  local root = environment.session
  lose_processes(environment.id)
  redis.call('DEL', key('environment', environment.id), key('environment', environment.id, 'orphans'))
  redis.call('ZREM', key('environments'), environment.id)
  redis.call('ZREM', counted_environments_key(environment), environment.id)
  local session = read_fields(key('session', root), 'environment', 'ended')
  if environment.persistent and not session.environment and read_retention_end(root) then
    retain_workspace(root, environment.retention_seconds)
  end
  if session.ended == 'expired' then
    release_ownership_if_idle(root)
  end
end
