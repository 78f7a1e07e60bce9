-- Works out where a session's files are.
--
-- A destination is where a profile's settings point, such as an SSH host's name. A place is what a worker
-- really reaches there. Workers with the same place reach the same workspaces.
--
-- A workspace is named by its root's key, and its record outlives the session's. The record has a copy for
-- each place that holds the files, with these fields:
--
--   destination  The destination by which the copy was reached.
--   worker       The name of the worker that reached it.
--   time         When an environment last started on it, or when it was last modified, in seconds. The newest
--                copy is used. The time is 0 if the copy is empty, and is missing until the copy is
--                measured or an environment starts on it.
--
-- If the session's files are in the snapshot store, the copies are only caches: see lib/heads.lua.
---@uses heads, summaries

local UNREACHED = 'unreached' -- stands for a place or a destination that a worker cannot reach now

local function is_live(lease)
  return tonumber(redis.call('ZSCORE', key('leases'), lease) or 0) > now
end

-- A lease that has lapsed still exists until it is reaped.
local function lease_exists(lease)
  return lease and redis.call('EXISTS', key('lease', lease)) == 1
end

local function list_live_workers(profile)
  local serving, workers = redis.call('HGETALL', key('serving', profile)), {}
  for index = 1, #serving, 2 do
    local lease = serving[index]
    if is_live(lease) then
      local backend, destination, place = string.match(serving[index + 1], '^(%S+) (%S+) (%S+)$')
      table.insert(workers, {lease = lease, backend = backend, destination = destination, place = place})
    end
  end
  return workers
end

-- See `awaited:<kind>:<name>` in lib/keys.lua.
local function is_awaited(kind, name)
  return name and redis.call('EXISTS', key('awaited', kind, name)) == 1
end

-- Return whether a place's workspaces have ever been listed. `listed` is empty while the first listing is
-- due.
local function is_listed(place)
  return (read_field(key('place', place), 'listed') or '') ~= ''
end

-- Return a workspace's record. `last` is "<place> <borrowed folder>" of the files that an environment last
-- used. `diverged` is set while the session has yet to be told that there are several copies.
local function read_workspace(root)
  local workspace = read_fields(key('workspace', root),
    'copies', 'last', 'profile', 'name', 'environment', 'diverged')
  workspace.copies = workspace.copies and cjson.decode(workspace.copies) or {}
  return workspace
end

local function read_retention_end(root)
  return tonumber(redis.call('ZSCORE', key('workspaces'), root))
end

-- Store a workspace's copies, and the fields in `...`. The record outlasts the retention, because the files
-- stay until a sweep removes them.
local function write_workspace(root, copies, ...)
  redis.call('HSET', key('workspace', root), 'format', FORMAT, 'copies', cjson.encode(copies), ...)
  redis.call('PEXPIREAT', key('workspace', root), (read_retention_end(root) or now) + SESSION_TTL * 1000)
  redis.call('ZREM', key('unlocated'), root)
end

-- Remove a workspace's record if neither a place nor a snapshot store has anything of it.
local function remove_workspace_if_unused(root, workspace)
  if not (next(workspace.copies) or is_in_store(read_head(root))) then
    redis.call('DEL', key('workspace', root))
    redis.call('ZREM', key('workspaces'), root)
  end
end

-- Have a workspace's retention end this many seconds from now.
local function retain_workspace(root, seconds)
  local retention_end = now + math.floor(seconds * 1000)
  write_with_ttl('ZADD', key('workspaces'), INDEX_TTL, retention_end, root)
  redis.call('PEXPIREAT', key('workspace', root), retention_end + SESSION_TTL * 1000)
  keep_summary_until(root, retention_end)
end

-- Have the workers at a place do their work on this workspace before any other.
local function mark_work_urgent(place, root)
  write_with_ttl('SADD', key('place', place, 'urgent'), BRIEF_TTL, root)
end

-- Return what is known of a profile's workers:
--
--   workers           The live workers.
--   live_places       The set of their places, whose size is `live_place_count`.
--   is_listing        True if calls are waiting for one of these places to be listed.
--   known_locations   The set of the places and destinations of all workers, including stopped ones.
--   workspace_kinds   The set of the kinds of workspace that they use: own, borrowed or none.
local function read_fleet_view(profile)
  local fleet = {
    profile = profile, workers = list_live_workers(profile), live_places = {}, live_place_count = 0,
    known_locations = {}, workspace_kinds = {},
  }
  for _, worker in ipairs(fleet.workers) do
    if not fleet.live_places[worker.place] then
      fleet.live_places[worker.place] = true
      fleet.live_place_count = fleet.live_place_count + 1
    end
    fleet.is_listing = fleet.is_listing or is_awaited('listing', worker.place)
    fleet.known_locations[worker.destination] = true
  end
  for _, text in ipairs(redis.call('HVALS', key('seats', profile))) do
    local remembered = cjson.decode(text)
    fleet.known_locations[remembered.place] = true
    fleet.known_locations[remembered.destination] = true
    fleet.workspace_kinds[remembered.workspace] = true
  end
  return fleet
end

-- Return whether a worker that served the profile in format 1 may have files that it has not reported.
local function awaits_earlier_worker(fleet)
  local unreported = key('unreported', fleet.profile)
  for _, worker in ipairs(fleet.workers) do
    local name = read_field(key('lease', worker.lease), 'name')
    if redis.call('HEXISTS', unreported, name) == 1 and is_listed(worker.place) then
      redis.call('HSET', unreported, name, 0)
    end
  end
  local flags = redis.call('HVALS', unreported)
  return #flags == 0 or string.find(table.concat(flags), '1')
end

-- Return the workspace's copies that the session could use, newest first. A copy that no live worker reaches
-- is left out if the profile has been pointed away from it, or if it is past its retention.
local function list_usable_copies(fleet, root, workspace, session)
  local is_retained = (read_retention_end(root) or math.huge) > now
  local keeps_files = fleet.workspace_kinds.own or fleet.workspace_kinds.borrowed
  local copies, usable = keeps_files and workspace.copies or {}, {}
  -- The session's own record has the place of files that end with their environment, and of format 1's files.
  if session.place and not copies[session.place] then
    copies[session.place] = {destination = session.destination, time = math.huge}
  end
  for place, copy in pairs(copies) do
    local is_kept = is_retained or copy.time == math.huge
    local may_come_back = fleet.known_locations[place] or fleet.known_locations[copy.destination]
    if fleet.live_places[place] or (is_kept and may_come_back) then
      copy.place = place
      table.insert(usable, copy)
    end
  end
  -- A copy with no time comes first, since it may be the newest. In a tie, a reachable copy comes first.
  local function tie_breaker(copy)
    return (fleet.live_places[copy.place] and 'a' or 'b') .. copy.place
  end
  table.sort(usable, function(one, other)
    local one_time, other_time = one.time or math.huge, other.time or math.huge
    return one_time > other_time or (one_time == other_time and tie_breaker(one) < tie_breaker(other))
  end)
  return usable
end

-- Return the state of the snapshot store with this id, or nil if no live worker has it. With `place`, only the
-- workers there count.
local function read_store_state(fleet, store, place)
  local state
  for _, worker in ipairs(fleet.workers) do
    local lease = read_fields(key('lease', worker.lease), 'store', 'store_state')
    if (place or worker.place) == worker.place and lease.store == store then
      state = lease.store_state or 'up' -- it comes with the first heartbeat
      if state ~= 'down' then
        break
      end
    end
  end
  return state
end

-- Return whether a call that was orphaned in the environment, and may have been taken over, still needs it.
local function has_orphaned_calls(id)
  for _, call_id in ipairs(redis.call('SMEMBERS', key('environment', id, 'orphans'))) do
    local call = read_fields(key('call', call_id), 'state', 'environment', 'closed_by')
    if call.state == 'running' and call.environment == id and not call.closed_by then
      return true
    end
  end
  return false
end

-- Return whether a session should wait before it leaves its live copy, which no serving worker reaches.
local function awaits_live_copy(head, place)
  local environment = read_fields(key('environment', head.writer or ''), 'holder')
  if not environment.holder then
    return false
  elseif has_orphaned_calls(head.writer) then -- they can go on only there
    return true
  elseif not head.used then
    return false
  elseif lease_exists(environment.holder) then -- it is about to save, or to be reaped
    return now - head.used < TIMINGS_MS.save_interval or not is_live(environment.holder)
      or redis.call('HEXISTS', key('lease', environment.holder), 'withdrawn') == 1
  end
  return is_awaited('place', place) -- its jobs are still running there
end

-- Return where a session with files in the snapshot store may start, or nil if its copies decide that.
local function locate_saved_files(fleet, workspace, head)
  local live = head.live or string.match(workspace.last or '', '^%S+')
  if fleet.live_places[live] then
    return {place = live}
  end
  local copy, store_state = workspace.copies[live], read_store_state(fleet, head.store)
  if copy and (store_state or 'down') == 'down' then
    return {place = live, worker = copy.worker}
  elseif not store_state then
    return head.portable == 'files' and {wait = 'unknown'} or nil
  elseif copy and awaits_live_copy(head, live) then
    return {wait = 'busy'}
  end
  return {}
end

-- Return the `queue` of a worker that is about to save the session's files, at a `place` where no worker
-- serves its profile. That worker is draining, or has served the profile there before, or is stopping with an
-- unsaved copy whose environment has ended.
local function find_saver(fleet, root, workspace, head, session)
  local last_place = string.match(workspace.last or '', '^%S+') or next(workspace.copies)
  local place = session.place or head.live or last_place
  if not (session.place or workspace.copies[place or '']) or fleet.live_places[place] then
    return nil
  end
  local is_untried = workspace.copies[place]
    and redis.call('GET', key('place', place, 'tried', root)) ~= (head.writer or '')
  local is_wanted = {
    draining = true,
    serving = is_untried and not fleet.known_locations[place] and (head.used or not head.portable),
    stopping = is_untried and head.used and redis.call('EXISTS', key('environment', head.writer or '')) == 0,
  }
  for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '(' .. now, '+inf')) do
    local worker = read_fields(key('lease', lease), 'queue', 'saves_at', 'withdrawn')
    if string.find(worker.saves_at or '', place, 1, true) and is_wanted[worker.withdrawn or 'serving'] then
      return {queue = worker.queue, place = place}
    end
  end
end

-- Return the copy that a session must use. If the session has no files and may start anywhere, the table has
-- no `place`. It also has these fields:
--
--   store              The id of the snapshot store that the session's worker must have, if any.
--   wait               Set if the session cannot start yet. 'busy' ends by itself, and 'unknown' ends only
--                      when a worker reports or measures a copy.
--   saver              The worker that the session is waiting for, if any. See `find_saver`.
--   unmeasured_places  The reachable places whose copies have yet to be measured.
--   other_workers      The workers with older copies, if the session has yet to be told about them.
local function locate_files(session_key, fleet)
  local root = string.match(session_key, '^%x+') -- a closing session's key ends in its token
  local workspace = read_workspace(root)
  local session = read_fields(key('session', session_key), 'place', 'destination', 'cwd')
  local is_unlocated = fleet.workspace_kinds.own and not (session.cwd or session.place)
    and tonumber(redis.call('ZSCORE', key('unlocated'), root) or 0) > now and awaits_earlier_worker(fleet)

  local function listing_matters()
    return fleet.live_place_count > 1 or is_unlocated or redis.call('EXISTS', key('deleted', root)) == 1
  end
  if not workspace.last and (is_awaited('fleet', 'all') or (fleet.is_listing and listing_matters())) then
    return {wait = 'busy', unmeasured_places = {}}
  end

  local head = read_head(root)
  local saver = find_saver(fleet, root, workspace, head, session)
  if saver then
    return {wait = 'busy', saver = saver, unmeasured_places = {}}
  end
  local is_portable = head.portable and fleet.workspace_kinds.own and session_key == root and not session.place
    and not (session.cwd and string.find(workspace.last or '', ' %S'))
  local saved = is_portable and locate_saved_files(fleet, workspace, head)
  if saved then
    saved.unmeasured_places = {}
    saved.store = read_store_state(fleet, head.store, saved.place) and head.store
    return saved
  end

  local copies = list_usable_copies(fleet, root, workspace, session)
  local chosen, other_workers = copies[1] or {}, {}
  chosen.unmeasured_places = {}
  if is_unlocated or (#copies > 1 and not chosen.time) then
    chosen.wait = 'unknown'
  end
  for index, copy in ipairs(copies) do
    local place = copy.place
    if fleet.live_places[place] and redis.call('HGET', key('place', place, 'work'), root) == 'measure' then
      chosen.wait = is_awaited('measuring', place) and 'busy' or 'unknown'
      table.insert(chosen.unmeasured_places, place)
    end
    if index > 1 and copy.time ~= 0 then
      table.insert(other_workers, copy.worker)
    end
  end
  if workspace.diverged and #other_workers > 0 then
    chosen.other_workers = other_workers
  end
  local store = head.snapshots or (head.head and head.store)
  chosen.store = store and read_store_state(fleet, store, chosen.place) and store
  return chosen
end
