-- uses: reaper
-- What workers find at their places, and what they are asked to do there. ARGV[2] names the step.
local step = ARGV[2]

-- Calls do not give up on a place that is getting on with its measuring.
local function note_progress(place)
  redis.call('SET', key('awaited', 'measuring', place), 1, 'PX', TIMINGS_MS.workspace_report_timeout)
end

local function ask(place, name, work)
  write_with_ttl('HSETNX', key('place', place, 'work'), YEAR, name, work)
end

-- The place had another identity: in format 1 Podman's changed with each request, and a host can be renamed.
local function adopt_earlier_identity(name, record, at)
  local session = read_fields(key('session', name), 'place', 'destination', 'borrowed')
  if at.backend == 'docker' and session.destination == at.destination and session.borrowed == '' then
    redis.call('HSET', key('session', name), 'place', at.place)
  end
  if at.replaces and record.copies[at.replaces] then
    record.copies[at.place], record.copies[at.replaces] = record.copies[at.replaces], nil
    write_workspace(name, record.copies)
    if record.last == at.replaces .. ' ' then
      redis.call('HSET', key('workspace', name), 'last', at.place .. ' ')
    end
  end
end

local function learn(name, at)
  local record = read_workspace(name)
  if not record.copies[at.place] then
    adopt_earlier_identity(name, record, at)
  end
  if record.copies[at.place] then
    return
  end
  local has_others = next(record.copies)
  record.copies[at.place] = {destination = at.destination, worker = at.worker}
  write_workspace(name, record.copies)
  if has_others then
    redis.call('HSET', key('workspace', name), 'diverged', 1)
  end
  -- A place that was never listed may hold files that were deleted without its knowledge.
  if has_others or (not at.listed and redis.call('EXISTS', key('deleted', name)) == 1) then
    for place, copy in pairs(record.copies) do
      if not copy.time or place == string.match(record.last or '', '^%S+') then
        ask(place, name, 'measure')
        note_progress(place)
      end
    end
  end
  if read_field(key('session', name), 'place') ~= at.place or has_others then
    recheck_place(name)
  end
end

local function is_overdue(name)
  return (retention_end(name) or math.huge) <= now and not read_field(key('session', name), 'environment')
end

local steps = {}

-- Records some of the workspaces that a place holds, and gives those that are past their retention.
-- One that is not known starts its retention now: after a wipe, none may look long unused.
function steps.report(place, facts, names)
  local at, overdue = cjson.decode(facts), {}
  at.place, at.listed, at.replaces = place, is_listed(place), read_field(key('place', place), 'replaces')
  local function consider(name)
    local is_unwanted = string.find(redis.call('HGET', key('place', place, 'work'), name) or '', '^remove')
    if is_overdue(name) then
      table.insert(overdue, name)
    elseif not is_unwanted and redis.call('EXISTS', key('spare', name)) == 0 then
      if not retention_end(name) then
        retain_workspace(name, at.retention_seconds)
      end
      learn(name, at)
    end
  end
  for _, name in ipairs(cjson.decode(names)) do
    skip_newer_format(consider, name)
  end
  return overdue
end

function steps.is_overdue(name)
  return is_overdue(name)
end

-- Lets the calls go on that waited for the listing, even if it has failed.
function steps.end_listing(place, outcome)
  if outcome == 'complete' then
    write_with_ttl('HSET', key('place', place), SESSION_TTL, 'format', FORMAT, 'listed', epoch())
  end
  redis.call('ZREMRANGEBYSCORE', key('workspaces'), '-inf', now - YEAR * 1000)
  if redis.call('DEL', key('awaited', 'listing', place)) == 1 then
    sweep('+inf')
  end
end

-- Whether the place has to be listed, the urgent work there, and some of the rest. Work is names and what to do.
function steps.work(place)
  local must_list = (read_field(key('place', place), 'listed') or epoch()) ~= epoch()
  local work, urgent = key('place', place, 'work'), {}
  for _, name in ipairs(redis.call('SPOP', key('place', place, 'urgent'), 1000)) do
    local asked = redis.call('HGET', work, name)
    if asked then
      table.insert(urgent, name)
      table.insert(urgent, asked)
    end
  end
  return {must_list and 1 or 0, urgent, redis.call('HRANDFIELD', work, 1000, 'WITHVALUES')}
end

-- Without `modified`, the backend cannot tell: the copy then counts as old, and not as empty.
function steps.measured(place, name, modified)
  if redis.call('HGET', key('place', place, 'work'), name) ~= 'measure' then
    return
  end
  redis.call('HDEL', key('place', place, 'work'), name)
  note_progress(place)
  local record = read_workspace(name)
  local copy = record.copies[place]
  if not copy then
    return
  end
  local deleted = not copy.time and tonumber(redis.call('GET', key('deleted', name)))
  copy.time = tonumber(modified) or copy.time or 1
  if deleted and copy.time > 1 and copy.time * 1000 < deleted then
    record.copies[place] = nil
    ask(place, name, 'remove')
  end
  write_workspace(name, record.copies)
  recheck_place(name)
  for _, id in ipairs(redis.call('SMEMBERS', key('session', name, 'calls'))) do
    skip_newer_format(examine, id, now)
  end
end

function steps.note_files(place, name, has_files)
  if read_field(key('workspace', name), 'copies') then
    redis.call('HSET', key('workspace', name), 'has_files', has_files == '1' and place or '')
  end
end

-- The place no longer holds the workspace.
function steps.forget(place, name)
  local record = read_workspace(name)
  redis.call('HDEL', key('place', place, 'work'), name)
  redis.call('ZREM', key('unlocated'), name)
  record.copies[place] = nil
  if next(record.copies) then
    write_workspace(name, record.copies)
  else
    redis.call('DEL', key('workspace', name))
    redis.call('ZREM', key('workspaces'), name)
  end
  if read_field(key('session', name), 'place') == place then
    redis.call('HDEL', key('session', name), 'place', 'destination')
  end
end

return steps[step](unpack(ARGV, 3))
