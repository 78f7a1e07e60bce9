-- uses: limits placement processes
-- The records of environments. ARGV[2] names the step, and ARGV[3] the lease that takes it.
-- An environment is reserved before it is made and removed after it is destroyed, so one with no record is an
-- orphan. It is current while its session points at it.
local step, lease = unpack(ARGV, 2)
local SWEEP_MS = TIMINGS_MS.sweep_interval + 1000

local function is_known(worker)
  return worker and redis.call('EXISTS', key('lease', worker)) == 1
end

local function read(id)
  local stored = read_fields(key('environment', id), 'facts', 'holder', 'created', 'reason', 'kept', 'moved', 'had_files')
  if not stored.facts then
    return nil
  end
  local record = cjson.decode(stored.facts)
  local session = read_fields(key('session', record.session), 'token', 'environment', 'owner', 'secret')
  record.holder, record.age_seconds = stored.holder, (now - stored.created) / 1000
  record.reason, record.files_kept = stored.reason or nil, stored.kept == '1'
  record.has_processes = redis.call('EXISTS', key('processes', id)) == 1
  record.has_moved, record.had_files = stored.moved == '1', stored.had_files == '1'
  record.is_current = session.environment == id
  record.secret = record.is_current and session.secret or ''
  -- A worker that was reaped has no lease, and so touches nothing.
  record.is_held = is_known(record.holder)
  record.is_ours = is_known(lease) and (record.holder == lease or not record.is_held
    or session.token ~= record.token or (record.is_current and session.owner == lease))
  return record
end

local function counted(record)
  return key('profile', record.profile, 'environments')
end

local function look_again(record, seconds)
  write_with_ttl('ZADD', key('environments'), 11 * YEAR, now + math.floor(seconds * 1000), record.id)
end

local function exceeded_limit(record)
  local most = limits_of(record.profile).environments
  while most and redis.call('ZCARD', counted(record)) >= most do
    local first, expiry = unpack(redis.call('ZRANGE', counted(record), 0, 0, 'WITHSCORES'))
    if redis.call('EXISTS', key('environment', first)) == 1 then
      return overload('limits.environments', most, math.max(expiry - now, 0) + SWEEP_MS)
    end
    redis.call('ZREM', counted(record), first)
  end
end

local function retire(record, reason)
  redis.call('ZREM', counted(record), record.id)
  if record.is_current then
    local session = key('session', record.session)
    redis.call('HDEL', session, 'environment')
    redis.call('HSET', session, 'ended', reason)
    if not record.persistent then
      redis.call('HDEL', session, 'place', 'destination')
    end
  end
end

local function remove(record)
  lose_processes(record.id)
  redis.call('DEL', key('environment', record.id))
  redis.call('ZREM', key('environments'), record.id)
  redis.call('ZREM', counted(record), record.id)
  local name = key('session', record.session)
  local session = read_fields(name, 'environment', 'ended')
  if record.persistent and not session.environment and retention_end(record.session) then
    retain_workspace(record.session, record.retention_seconds)
  end
  if session.ended == 'expired' and redis.call('EXISTS', name .. ':calls') == 0 then
    redis.call('HDEL', name, 'owner') -- so that a worker that has come since gets its share
  end
end

local steps = {}

function steps.session(name, token)
  local session = read_fields(key('session', name), 'token', 'owner', 'environment', 'cwd', 'image')
  return cjson.encode({
    is_open = session.token == token, is_ours = session.owner == lease and is_known(lease),
    was_deleted = redis.call('EXISTS', key('deleted', name)) == 1,
    cwd = session.cwd or nil, image = session.image or nil,
    environment = session.environment and read(session.environment) or nil,
  })
end

function steps.read(id)
  local record = read(id)
  return record and cjson.encode(record) or false
end

-- Gives a fence, or the limit that leaves no room for it, or that the session's files are at another place.
function steps.reserve(facts, destination)
  local record = cjson.decode(facts)
  -- The same settings can come to reach another daemon or host while their worker runs.
  local copy = locate(record.session, read_fleet_view(record.profile))
  if copy.destination == destination and copy.place ~= record.place then
    recheck_place(record.session)
    return cjson.encode({is_elsewhere = true})
  end
  local past = exceeded_limit(record)
  if past then
    return cjson.encode({overload = past})
  end
  local longest = record.max_age_seconds + record.lifetime_seconds + UNFINISHED_TTL
  write_with_ttl('HSET', key('environment', record.id), math.ceil(longest),
    'format', FORMAT, 'facts', facts, 'holder', lease, 'created', now)
  write_with_ttl('ZADD', counted(record), 11 * YEAR, now + math.floor(record.lifetime_seconds * 1000), record.id)
  look_again(record, record.lifetime_seconds / 2)
  if record.persistent then
    retain_workspace(record.session, longest + record.retention_seconds)
  end
  return cjson.encode({fence = next_token()})
end

-- Makes the environment's files the newest copy. Says whether they are those of the session's previous environment
-- since it was opened, and whether it last had a workspace at another place.
local function use_files(record, session, destination)
  local workspace, name = read_workspace(record.session), key('session', record.session)
  local files = record.place .. ' ' .. (record.borrowed ~= cjson.null and record.borrowed or '')
  local last = workspace.last or session.place and session.place .. ' ' .. (session.borrowed or '')
  local has_moved = last and string.sub(last, -1) == ' ' and string.match(last, '^%S+') ~= record.place
  if not record.persistent then
    redis.call('HSET', name, 'place', record.place, 'destination', destination, 'borrowed', 'nothing')
    return false, false
  end
  if next(workspace.copies) and not workspace.copies[record.place] then
    redis.call('HSET', key('workspace', record.session), 'diverged', 1) -- told of only if both come to count
  end
  local newest = now / 1000
  for place, copy in pairs(workspace.copies) do
    copy.time = copy.time or 1
    newest = place == record.place and newest or math.max(newest, copy.time + 1)
  end
  workspace.copies[record.place] = {destination = destination, worker = read_field(key('lease', lease), 'name'), time = newest}
  write_workspace(record.session, workspace.copies,
    'last', files, 'profile', record.profile, 'name', record.name, 'environment', record.id)
  redis.call('HDEL', name, 'place', 'destination', 'borrowed')
  redis.call('HDEL', key('place', record.place, 'work'), record.session) -- no earlier request may touch these files
  return last == files and (session.ended or session.environment or session.place), has_moved
end

function steps.activate(id, destination)
  local record = read(id)
  local name = record and key('session', record.session)
  local session = record and read_fields(name, 'token', 'owner', 'place', 'borrowed', 'ended', 'environment')
  if not (record and record.is_ours and session.token == record.token and session.owner == lease) then
    return steps.read(id)
  end
  local had_files = read_field(key('workspace', record.session), 'has_files') == record.place
  local is_kept, has_moved = use_files(record, session, destination)
  redis.call('HSET', key('environment', id), 'reason', session.ended or 'lost',
    'kept', is_kept and 1 or 0, 'moved', has_moved and 1 or 0, 'had_files', had_files and 1 or 0)
  redis.call('HSET', name, 'environment', id)
  redis.call('HDEL', name, 'ended')
  return steps.read(id)
end

-- Gives a fence, with which to attach.
function steps.hold(id, seconds, expires_in)
  local record = read(id)
  if not (record and record.is_ours) then
    return false
  end
  redis.call('HSET', key('environment', id), 'holder', lease)
  look_again(record, seconds)
  if expires_in then
    redis.call('ZADD', counted(record), 'XX', now + math.floor(expires_in * 1000), id)
  end
  return next_token()
end

-- If another worker holds it, that one ends it, once the calls that it is running there have finished.
function steps.retire(id, reason)
  local record = read(id)
  if not (record and record.is_ours) then
    return false
  end
  retire(record, reason)
  look_again(record, 0)
  return steps.read(id)
end

-- A warm pool's environments have no session, and so no record but this.
function steps.claim_spares(ready, ...)
  for _, id in ipairs({...}) do
    redis.call('SET', key('spare', id), lease, 'PX', TIMINGS_MS.abandoned_after)
  end
  if is_known(lease) then
    redis.call('HSET', key('lease', lease), 'warm', ready)
  end
end

function steps.remove(id)
  local record = read(id)
  if record then
    remove(record)
  end
end

-- Those that are due a look, and that this worker holds or could take over.
function steps.due(...)
  local reached, found = {}, {}
  for _, place in ipairs({...}) do
    reached[place] = true
  end
  local function consider(id, due)
    local record = read(id)
    if not record then
      redis.call('ZREM', key('environments'), id)
    elseif record.holder == lease or (record.is_ours and reached[record.place]) then
      table.insert(found, cjson.encode(record))
    elseif not record.is_held and now - due > record.lifetime_seconds * 1000 + TIMINGS_MS.abandoned_after then
      retire(record, 'expired') -- nobody reaches it, and by now its guest has ended itself
      remove(record)
    end
  end
  local due = redis.call('ZRANGEBYSCORE', key('environments'), '-inf', now, 'WITHSCORES')
  for index = 1, #due, 2 do
    skip_newer_format(consider, due[index], due[index + 1])
  end
  return found
end

return steps[step](unpack(ARGV, 4))
