-- uses: admission
-- What a worker serves, as routing and clients see it.

local function withdraw(lease)
  for profile in pairs(cjson.decode(read_field(key('lease', lease), 'profiles') or '{}')) do
    redis.call('HDEL', key('serving', profile), lease)
    redis.call('HDEL', key('lease', lease), 'offer:' .. profile)
  end
end

-- A worker's seat is remembered while it is away, which tells a machine that is down from a profile that has been
-- pointed elsewhere. A stopped worker is forgotten when another has or had its destination, or when all the others
-- are stopped too and one brings a new destination.
local function remember_worker(lease, profile, served)
  local seats, seat = key('seats', profile), read_field(key('lease', lease), 'seat')
  local stored, alive, known, replaces_all = redis.call('HGETALL', seats), {}, {}, true
  for _, worker in ipairs(live_workers(profile)) do
    alive[read_field(key('lease', worker.lease), 'seat') or ''] = true
    replaces_all = replaces_all and worker.lease == lease
  end
  for index = 1, #stored, 2 do
    known[stored[index]] = cjson.decode(stored[index + 1])
    replaces_all = replaces_all and known[stored[index]].destination ~= served.destination
  end
  local earlier, place = known[seat] or {}, served.place
  for other, it in pairs(known) do
    local is_replaced = it.destination == served.destination or it.destination == earlier.destination
    if not alive[other] and (is_replaced or replaces_all and not earlier.destination) then
      redis.call('HDEL', seats, other)
    end
  end
  if earlier.destination == served.destination and earlier.place ~= UNREACHED and earlier.place ~= place then
    if place == UNREACHED then
      place = earlier.place
    else
      write_with_ttl('HSET', key('place', place), SESSION_TTL, 'format', FORMAT, 'replaces', earlier.place)
    end
  end
  write_with_ttl('HSET', seats, SESSION_TTL, seat,
    cjson.encode({destination = served.destination, place = place, workspace = served.workspace}))
end

-- Has the workers list a place's workspaces, and calls wait for that, unless it has been done.
local function request_listing(place)
  if place ~= UNREACHED and not read_field(key('place', place), 'listed') then
    write_with_ttl('HSET', key('place', place), SESSION_TTL, 'format', FORMAT, 'listed', '')
    redis.call('SET', key('awaited', 'listing', place), 1, 'PX', TIMINGS_MS.workspace_report_timeout)
  end
end

-- Listing an SSH host takes a login, so a new fleet's only one is left to the sweep. Its sessions go there anyway.
local function request_listings(profile, served)
  local is_urgent = served.backend ~= 'ssh' or is_awaited('fleet', 'all')
    or redis.call('EXISTS', key('unlocated'), key('place', served.place, 'work')) > 0
    or read_field(key('place', served.place), 'replaces')
  for _, seat in ipairs(redis.call('HVALS', key('seats', profile))) do
    is_urgent = is_urgent or cjson.decode(seat).place ~= served.place
  end
  for _, worker in ipairs(is_urgent and {served, unpack(live_workers(profile))} or {}) do
    request_listing(worker.place)
  end
end

local function publish_places(lease, profiles)
  local seat = read_field(key('lease', lease), 'seat')
  for _, profile in ipairs(redis.call('HKEYS', key('offers'))) do
    if not profiles[profile] then
      redis.call('HDEL', key('seats', profile), seat)
    end
  end
  for profile, served in pairs(profiles) do
    if served.destination ~= UNREACHED then
      remember_worker(lease, profile, served)
    end
    request_listings(profile, served)
  end
end

local function publish(lease, service)
  publish_places(lease, service.profiles)
  withdraw(lease)
  redis.call('HSET', key('lease', lease), 'profiles', cjson.encode(service.profiles),
    'concurrency', service.concurrency, 'sources', service.sources)
  for profile, offer in pairs(service.tool_manifests) do
    local served = service.profiles[profile]
    write_with_ttl(served and 'HSET' or 'HSETNX', key('offers'), SESSION_TTL, profile, offer)
    if served then
      write_with_ttl('HSET', key('limits'), SESSION_TTL, profile, served.limits)
      profiles_to_admit[profile] = true
      redis.call('HSET', key('lease', lease), 'offer:' .. profile, offer)
      write_with_ttl('HSET', key('serving', profile), SESSION_TTL, lease,
        table.concat({served.backend, served.destination, served.place}, ' '))
    end
  end
end
