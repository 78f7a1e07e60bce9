-- Publishes a worker's manifest: the profiles that it serves, with their places, limits and tools.
--
-- A manifest is a `WorkerManifest` of store/workers.py. In stored names, a `seat` is a worker's id and an
-- `offer` is a tool manifest.
---@uses admission

-- Stop routing calls to a worker.
local function withdraw_manifest(lease)
  for profile in pairs(cjson.decode(read_field(key('lease', lease), 'profiles') or '{}')) do
    redis.call('HDEL', key('serving', profile), lease)
    redis.call('HDEL', key('lease', lease), 'offer:' .. profile)
  end
end

-- Record where a worker serves a profile. The record is kept while the worker is stopped. That is how routing
-- tells a machine that is down, for which calls wait, from a profile that now points somewhere else.
--
-- A stopped worker is forgotten when this worker has or had the same destination. All stopped workers are
-- forgotten when the only live worker is new and brings a new destination.
local function remember_worker(lease, profile, served)
  local remembered_key, worker_id = key('seats', profile), read_field(key('lease', lease), 'seat')
  local stored, remembered, is_alive = redis.call('HGETALL', remembered_key), {}, {}
  local is_only_live_worker, is_new_destination = true, true
  for _, worker in ipairs(list_live_workers(profile)) do
    is_alive[read_field(key('lease', worker.lease), 'seat') or ''] = true
    is_only_live_worker = is_only_live_worker and worker.lease == lease
  end
  for index = 1, #stored, 2 do
    local entry = cjson.decode(stored[index + 1])
    remembered[stored[index]] = entry
    is_new_destination = is_new_destination and entry.destination ~= served.destination
  end
  local previous, place = remembered[worker_id] or {}, served.place
  local replaces_all = is_only_live_worker and is_new_destination and not previous.destination
  for other_id, other in pairs(remembered) do
    local is_replaced = other.destination == served.destination or other.destination == previous.destination
    if not is_alive[other_id] and (is_replaced or replaces_all) then
      redis.call('HDEL', remembered_key, other_id)
    end
  end
  local has_new_place = previous.place ~= UNREACHED and previous.place ~= place
  if previous.destination == served.destination and has_new_place then
    if place == UNREACHED then -- the place is only down for now
      place = previous.place
    else -- the same place has a new id
      write_with_ttl('HSET', key('place', place), SESSION_TTL, 'format', FORMAT, 'replaces', previous.place)
    end
  end
  write_with_ttl('HSET', remembered_key, SESSION_TTL, worker_id,
    cjson.encode({destination = served.destination, place = place, workspace = served.workspace}))
end

-- Ask the workers to list a place's workspaces, and have calls wait for that, unless it was asked before.
local function request_listing(place)
  if place ~= UNREACHED and not read_field(key('place', place), 'listed') then
    write_with_ttl('HSET', key('place', place), SESSION_TTL, 'format', FORMAT, 'listed', '')
    redis.call('SET', key('awaited', 'listing', place), 1, 'PX', TIMINGS_MS.workspace_report_timeout)
  end
end

-- Request a listing of each of the profile's places. Listing an SSH host takes a login, so if that is the
-- only place of a new fleet, the listing is left to the sweep. All sessions go to that place anyway.
local function request_listings(profile, served)
  local is_urgent = served.backend ~= 'ssh' or is_awaited('fleet', 'all')
    or redis.call('EXISTS', key('unlocated'), key('place', served.place, 'work')) > 0
    or read_field(key('place', served.place), 'replaces')
  for _, remembered in ipairs(redis.call('HVALS', key('seats', profile))) do
    is_urgent = is_urgent or cjson.decode(remembered).place ~= served.place
  end
  if is_urgent then
    for _, worker in ipairs({served, unpack(list_live_workers(profile))}) do
      request_listing(worker.place)
    end
  end
end

local function publish_places(lease, profiles)
  local worker_id = read_field(key('lease', lease), 'seat')
  for _, profile in ipairs(redis.call('HKEYS', key('offers'))) do
    if not profiles[profile] then
      redis.call('HDEL', key('seats', profile), worker_id)
    end
  end
  for profile, served in pairs(profiles) do
    if served.destination ~= UNREACHED then
      remember_worker(lease, profile, served)
    end
    request_listings(profile, served)
  end
end

-- Replace what a worker has published.
local function publish_manifest(lease, manifest)
  publish_places(lease, manifest.profiles)
  withdraw_manifest(lease)
  redis.call('HSET', key('lease', lease), 'profiles', cjson.encode(manifest.profiles),
    'concurrency', manifest.concurrency, 'sources', manifest.sources, 'recoverable', manifest.recoverable,
    'saves_at', manifest.saves_at, 'store', manifest.store, 'shares_store', manifest.shares_store and '1' or '')
  for profile, tool_manifest in pairs(manifest.tool_manifests) do
    local served = manifest.profiles[profile]
    if served then
      write_with_ttl('HSET', key('offers'), SESSION_TTL, profile, tool_manifest)
      write_with_ttl('HSET', key('limits'), SESSION_TTL, profile, served.limits)
      profiles_to_admit[profile] = true -- its limits may have been raised
      redis.call('HSET', key('lease', lease), 'offer:' .. profile, tool_manifest)
      write_with_ttl('HSET', key('serving', profile), SESSION_TTL, lease,
        table.concat({served.backend, served.destination, served.place}, ' '))
    else -- only make the profile's name known
      write_with_ttl('HSETNX', key('offers'), SESSION_TTL, profile, tool_manifest)
    end
  end
end
