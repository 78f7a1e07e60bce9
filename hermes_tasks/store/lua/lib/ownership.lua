-- Decides which worker owns a session. No other code reads or writes the fields `owner` and `recheck`.
--
-- 1. A root session has at most one owner. Every call of its session tree goes to the owner's queue, and only
--    the owner may claim it, because the owner is the worker that is connected to the environment.
-- 2. The owner keeps the session for as long as it serves the session's profile. That ends when the worker is
--    reaped, leaves, withdraws in order to stop or to drain, or drops the profile from its configuration.
-- 3. A withdrawn worker hands a session over only when it has finished or handed over that session's calls.
--    A draining one also keeps a session for as long as it waits for that session's background processes.
-- 4. A session that needs an owner and has no files goes to the first worker that claims one of its calls.
--    A session with files goes to the least busy worker at their place, and waits if there is none.
--    If they are in the snapshot store, it goes to any worker with that store instead of waiting.
-- 5. When something new is learned about a session's files, the session is marked for a recheck. Its owner
--    then keeps it only if it is at the files' place.
-- 6. A session loses its owner when its environment has expired and it has no unfinished call.
--
-- `owner` holds a lease. It is not cleared when rule 2 ends the ownership, so it may name a worker that is
-- gone. In the functions below, `session` is a table from `read_session_with_owner`.
---@uses placement

-- Read the named fields of a root's record, along with those that this file needs.
local function read_session_with_owner(root, ...)
  return read_fields(key('session', root), 'owner', 'recheck', ...)
end

-- Return the lease that owns the session or last did, or false.
local function read_owner(root)
  return read_field(key('session', root), 'owner')
end

-- Return whether the session has an owner on record, even one that is gone.
local function has_recorded_owner(session)
  return session.owner ~= false
end

local function is_recorded_owner(lease, session)
  return session.owner == lease
end

local function has_live_owner(root)
  return is_live(read_owner(root) or '')
end

-- Rule 2.
local function has_serving_owner(session, profile)
  return session.owner and redis.call('HEXISTS', key('serving', profile), session.owner) == 1
end

-- Rule 3. A new owner would attach to the environment, which cuts the old one off from its calls there.
local function awaits_handover(root, session)
  return session.owner and redis.call('HEXISTS', key('lease', session.owner), 'withdrawn') == 1
    and #redis.call('SINTER', key('lease', session.owner, 'calls'), key('session', root, 'calls')) > 0
end

-- Rule 3.
local function is_kept_for_processes(root, session)
  local worker = read_fields(key('lease', session.owner or ''), 'withdrawn', 'drain')
  if worker.withdrawn ~= 'draining' or not worker.drain or cjson.decode(worker.drain).seconds_left == 0 then
    return false
  end
  local id = read_field(key('session', root), 'environment') or ''
  return read_field(key('environment', id), 'holder') == session.owner
    and redis.call('EXISTS', key('processes', id)) == 1
end

-- Return whether a worker that serves the profile has the place and the store that `locate_files` asks for.
local function reaches_files(lease, profile, files)
  local place = string.match(redis.call('HGET', key('serving', profile), lease), '%S+$')
  return (files.place or place) == place
    and (not files.store or files.store == read_field(key('lease', lease), 'store'))
end

local function find_least_busy_worker(fleet, files, root)
  local best_lease, best_load
  for _, worker in ipairs(fleet.workers) do
    -- The fraction breaks ties, differently for each session.
    local load = redis.call('SCARD', key('lease', worker.lease, 'calls'))
      + tonumber(string.sub(redis.sha1hex(root .. worker.lease), 1, 4), 16) / 0x10000
    if (not best_lease or load < best_load) and reaches_files(worker.lease, fleet.profile, files) then
      best_lease, best_load = worker.lease, load
    end
  end
  return best_lease
end

-- Decide which worker gets a session's next call, and assign an owner if rule 4 picks one. Return one of:
--
--   {lease = ...}        This worker.
--   {backend = ...}      Any worker, through the profile's shared queue for this backend.
--   {is_delayed = true}  None yet, for a reason that ends by itself.
--   {place = ...}        None, because no live worker reaches the files. The place is nil if it is unknown.
local function choose_worker(root, profile)
  local session = read_session_with_owner(root)
  local is_owned = has_serving_owner(session, profile)
  if is_owned and not session.recheck then
    return {lease = session.owner}
  end
  local fleet = read_fleet_view(profile)
  local files = locate_files(root, fleet)
  for _, place in ipairs(files.unmeasured_places) do
    mark_work_urgent(place, root)
  end
  if files.saver and is_kept_for_processes(root, session) then
    return {lease = session.owner}
  elseif files.saver then
    redis.call('PUBLISH', files.saver.queue, string.match(root, '^%x+') .. ' wanted ' .. files.saver.place)
  end
  if files.wait == 'busy' or awaits_handover(root, session) then
    return {is_delayed = true}
  end
  if files.wait then
    return {place = files.place}
  end
  if is_owned and reaches_files(session.owner, profile, files) then
    return {lease = session.owner}
  end
  if not (files.place or files.store) and fleet.workers[1] then
    return {backend = fleet.workers[1].backend}
  end
  local lease = find_least_busy_worker(fleet, files, root)
  if not lease then
    return {place = files.place}
  end
  -- Things may change before the worker claims the call, so the claim checks the files again.
  redis.call('HSET', key('session', root), 'owner', lease, 'recheck', 1)
  return {lease = lease}
end

-- Return whether the worker may claim a call of the session, and make it the owner if so. If the files had to
-- be located for that, also return what `locate_files` found.
local function take_ownership(lease, root, session, profile)
  if redis.call('HEXISTS', key('serving', profile), lease) == 0 then
    return session.owner == lease and is_kept_for_processes(root, session)
  end
  if session.owner == lease and not session.recheck then
    return true
  end
  local is_free = not has_serving_owner(session, profile) and not awaits_handover(root, session)
  if not (is_free or session.owner == lease) then
    return false
  end
  local files = locate_files(root, read_fleet_view(profile))
  if files.wait or not reaches_files(lease, profile, files) then
    return false
  end
  redis.call('HSET', key('session', root), 'owner', lease)
  redis.call('HDEL', key('session', root), 'recheck', 'stranded')
  return true, files
end

-- Rule 5: have the session's next call locate the files again, instead of going straight to the owner.
local function request_owner_recheck(root)
  if read_field(key('session', root), 'token') then
    redis.call('HSET', key('session', root), 'recheck', 1)
  end
end

-- A closing session's last call must reach the owner, wherever the files are.
local function cancel_owner_recheck(root)
  redis.call('HDEL', key('session', root), 'recheck')
end

-- Rule 6. It lets workers that have joined since get their share of the sessions.
local function release_ownership_if_idle(root)
  if redis.call('EXISTS', key('session', root, 'calls')) == 0 then
    redis.call('HDEL', key('session', root), 'owner')
  end
end

-- Return whether a worker may attach to an environment or end it. A worker that has been reaped never may.
-- Any other may if it is the holder, if the holder is gone, if the environment's session has been closed, or
-- if it owns the session and the environment is current or has calls to take over.
local function may_act_on_environment(lease, environment, session)
  return lease_exists(lease) and (
    environment.holder == lease
    or not environment.is_held
    or session.token ~= environment.token
    or ((environment.is_current or environment.has_orphaned_calls) and session.owner == lease))
end
