-- Where a session's files are.
--
-- A workspace's record outlives its session's. It has a copy for each place that holds the files. A copy has the
-- `destination` and the `worker` by which it was reached, and a `time` by which the newest is chosen: when an
-- environment last started on it, or when it was last modified. That is 0 if it is empty, and missing until needed.

local UNREACHED = 'unreached'
local YEAR = 365 * 24 * 3600

local function is_live(lease)
  return tonumber(redis.call('ZSCORE', key('leases'), lease) or 0) > now
end

local function live_workers(profile)
  local serving, workers = redis.call('HGETALL', key('serving', profile)), {}
  for index = 1, #serving, 2 do
    if is_live(serving[index]) then
      local backend, destination, place = string.match(serving[index + 1], '^(%S+) (%S+) (%S+)$')
      table.insert(workers, {lease = serving[index], backend = backend, destination = destination, place = place})
    end
  end
  return workers
end

local function is_awaited(kind, name)
  return name and redis.call('EXISTS', key('awaited', kind, name)) == 1
end

-- Whether it has ever said which workspaces it holds. `listed` is empty from when it is first asked to.
local function is_listed(place)
  return (read_field(key('place', place), 'listed') or '') ~= ''
end

local function read_workspace(name)
  local record = read_fields(key('workspace', name), 'copies', 'last', 'profile', 'name', 'environment', 'diverged')
  record.copies = record.copies and cjson.decode(record.copies) or {}
  return record
end

local function retention_end(name)
  return tonumber(redis.call('ZSCORE', key('workspaces'), name))
end

-- The record lasts beyond the retention, since the files go only when a sweep comes to them.
local function write_workspace(name, copies, ...)
  redis.call('HSET', key('workspace', name), 'format', FORMAT, 'copies', cjson.encode(copies), ...)
  redis.call('PEXPIREAT', key('workspace', name), (retention_end(name) or now) + SESSION_TTL * 1000)
  redis.call('ZREM', key('unlocated'), name)
end

local function retain_workspace(name, seconds)
  local until_when = now + math.floor(seconds * 1000)
  write_with_ttl('ZADD', key('workspaces'), 11 * YEAR, until_when, name)
  redis.call('PEXPIREAT', key('workspace', name), until_when + SESSION_TTL * 1000)
end

-- Has the session's next call look for its files again, instead of going straight to its owner.
local function recheck_place(name)
  if read_field(key('session', name), 'token') then
    redis.call('HSET', key('session', name), 'recheck', 1)
  end
end

-- Has the workers at a place do what was asked for this workspace before any other.
local function hurry(place, name)
  write_with_ttl('SADD', key('place', place, 'urgent'), BRIEF_TTL, name)
end

-- What is known of a profile's workers, the stopped ones too: where they point, and what they make there.
local function read_fleet_view(profile)
  local outlook = {profile = profile, workers = live_workers(profile), live = {}, served = {}, kinds = {}, places = 0}
  for _, worker in ipairs(outlook.workers) do
    outlook.places = outlook.places + (outlook.live[worker.place] and 0 or 1)
    outlook.is_listing = outlook.is_listing or is_awaited('listing', worker.place)
    outlook.live[worker.place], outlook.served[worker.destination] = true, true
  end
  for _, text in ipairs(redis.call('HVALS', key('seats', profile))) do
    local seat = cjson.decode(text)
    outlook.served[seat.place], outlook.served[seat.destination], outlook.kinds[seat.workspace] = true, true, true
  end
  return outlook
end

-- Whether a worker that served the profile in format 1 may have files that it has not reported.
local function awaits_earlier_worker(outlook)
  local unreported = key('unreported', outlook.profile)
  for _, worker in ipairs(outlook.workers) do
    local name = read_field(key('lease', worker.lease), 'name')
    if redis.call('HEXISTS', unreported, name) == 1 and is_listed(worker.place) then
      redis.call('HSET', unreported, name, 0)
    end
  end
  local states = redis.call('HVALS', unreported)
  return #states == 0 or string.find(table.concat(states), '1')
end

-- The copies that count. One does not if the profile has been pointed away from it, or if it is out of reach and
-- past its retention.
local function copies_within(outlook, name, record, session)
  local is_retained = (retention_end(name) or math.huge) > now
  local copies, found = (outlook.kinds.own or outlook.kinds.borrowed) and record.copies or {}, {}
  -- The session has the place of files that end with their environment, and of any that format 1 stored.
  if session.place and not copies[session.place] then
    copies[session.place] = {destination = session.destination, time = math.huge}
  end
  for place, copy in pairs(copies) do
    if outlook.live[place] or (is_retained or copy.time == math.huge)
      and (outlook.served[place] or outlook.served[copy.destination]) then
      copy.place = place
      table.insert(found, copy)
    end
  end
  local function rank(copy)
    return (outlook.live[copy.place] and 'a' or 'b') .. copy.place
  end
  table.sort(found, function(one, other) -- newest first, and before them any that has no time
    local first, second = one.time or math.huge, other.time or math.huge
    return first > second or (first == second and rank(one) < rank(other))
  end)
  return found
end

-- Gives the copy that the session must use, or an empty table if it has no files and may start anywhere.
-- With `wait` it cannot start yet: 'busy' ends by itself, and 'unknown' only when a worker reports a copy.
local function locate(session_name, outlook)
  local name = string.match(session_name, '^%x+') -- a closed session's has its token added
  local record = read_workspace(name)
  local session = read_fields(key('session', session_name), 'place', 'destination', 'cwd')
  local is_unlocated = outlook.kinds.own and not (session.cwd or session.place)
    and tonumber(redis.call('ZSCORE', key('unlocated'), name) or 0) > now and awaits_earlier_worker(outlook)
  if not record.last and (is_awaited('fleet', 'all') or outlook.is_listing
    and (outlook.places > 1 or is_unlocated or redis.call('EXISTS', key('deleted', name)) == 1)) then
    return {wait = 'busy', unmeasured = {}}
  end
  local copies = copies_within(outlook, name, record, session)
  local chosen, others = copies[1] or {}, {}
  chosen.unmeasured = {}
  if is_unlocated or (#copies > 1 and not chosen.time) then
    chosen.wait = 'unknown'
  end
  for index, copy in ipairs(copies) do
    if outlook.live[copy.place] and redis.call('HGET', key('place', copy.place, 'work'), name) == 'measure' then
      chosen.wait = is_awaited('measuring', copy.place) and 'busy' or 'unknown'
      table.insert(chosen.unmeasured, copy.place)
    end
    if index > 1 and copy.time ~= 0 then
      table.insert(others, copy.worker)
    end
  end
  chosen.other_workers = record.diverged and #others > 0 and others
  return chosen
end
