-- uses: epoch limits placement
-- Which queue a call belongs in, and putting it there.

-- The message of Celery's protocol 2 in kombu's envelope. It has no arguments: the task's id is the call's.
-- Written here, a call's record and its message are stored in one step, and neither can exist alone.
local function push_task(queue, task, id, label, profile)
  write_with_ttl('LPUSH', queue, UNFINISHED_TTL, cjson.encode({
    ['body'] = 'W1tdLCB7fSwge31d', -- [[], {}, {}]
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    ['headers'] = {
      lang = 'py', task = task, id = id, root_id = id, retries = 0, ignore_result = true,
      argsrepr = '()', kwargsrepr = label, sent = now, profile = profile, format = FORMAT,
    },
    ['properties'] = {
      correlation_id = id, reply_to = '', delivery_mode = 2, priority = 0, body_encoding = 'base64',
      delivery_tag = id .. '.' .. next_token(), delivery_info = {exchange = '', routing_key = queue},
    },
  }))
end

-- A session stays with its owner for as long as that worker serves its profile, whatever others' files say.
local function has_owner(session, profile)
  return session.owner and redis.call('HEXISTS', key('serving', profile), session.owner) == 1
end

-- Whether a worker that serves the profile is at that place, if there is one.
local function is_at(place, profile, lease)
  return not place or place == string.match(redis.call('HGET', key('serving', profile), lease), '%S+$')
end

-- Its owner is stopping and still runs a call of its, which another worker would kill by attaching.
local function awaits_handover(name, session)
  return session.owner and redis.call('HEXISTS', key('lease', session.owner), 'draining') == 1
    and #redis.call('SINTER', key('lease', session.owner, 'calls'), key('session', name, 'calls')) > 0
end

-- The owner's queue; else that of the least busy worker that reaches the workspace; else, for a session
-- that is bound to no place, the shared one. While there is no such worker it gives nothing, and the place.
local function choose_queue(call)
  local session = read_fields(key('session', call.session), 'owner', 'recheck')
  local is_owned = has_owner(session, call.profile)
  if is_owned and not session.recheck then
    return read_field(key('lease', session.owner), 'queue')
  end
  local outlook = read_fleet_view(call.profile)
  local copy = locate(call.session, outlook)
  for _, place in ipairs(copy.unmeasured) do
    hurry(place, call.session)
  end
  if copy.wait == 'busy' or awaits_handover(call.session, session) then
    call.parked = nil -- its workspace is not out of reach, however long this takes
    return nil
  end
  if copy.wait then
    return nil, copy.place
  end
  if is_owned and is_at(copy.place, call.profile, session.owner) then
    return read_field(key('lease', session.owner), 'queue')
  end
  local place, best, least = copy.place
  for _, worker in ipairs(outlook.workers) do
    if not place then
      return namespace .. '.' .. call.profile .. '.' .. worker.backend
    end
    -- The fraction breaks ties, differently for each session.
    local load = redis.call('SCARD', key('lease', worker.lease, 'calls'))
      + tonumber(string.sub(redis.sha1hex(call.session .. worker.lease), 1, 4), 16) / 0x10000
    if worker.place == place and (not best or load < least) then
      best, least = worker.lease, load
    end
  end
  if best then
    redis.call('HSET', key('session', call.session), 'owner', best, 'recheck', 1)
    return read_field(key('lease', best), 'queue')
  end
  return nil, place
end

local function queued_call(id)
  local call = read_fields(key('call', id),
    'state', 'epoch', 'session', 'profile', 'task', 'label', 'queue', 'created', 'sent', 'deadline', 'parked')
  return call.state == 'queued' and call
end

local function last_start(call)
  return (call.created or now) + math.ceil((limits_of(call.profile).queue_timeout or UNFINISHED_TTL) * 1000)
end

-- A call has a `queue`, if only an empty one, from when it is admitted. Those that wait for that can be many, and
-- are looked at less often the longer they have waited.
local function recheck_later(id, call)
  local pause = call.queue and TIMINGS_MS.recheck_interval or math.min(math.max(now - call.created, TIMINGS_MS.recheck_interval), TIMINGS_MS.max_recheck_interval)
  local due = math.min(now + pause, tonumber(call.deadline) or math.huge, last_start(call))
  write_with_ttl('ZADD', key('queued'), UNFINISHED_TTL, due, id)
end

local function dispatch(id, call)
  call.queue = ''
  recheck_later(id, call)
  local is_readable, queue = skip_newer_format(choose_queue, call)
  if is_readable and queue then
    push_task(queue, call.task, id, call.label, call.profile)
    redis.call('HSET', key('call', id), 'queue', queue, 'sent', now, 'parked', '')
  else
    redis.call('HSET', key('call', id), 'queue', '', 'parked', tonumber(call.parked) or now)
  end
end

local function add_call(id, call, ...)
  write_with_ttl('HSET', key('call', id), UNFINISHED_TTL, 'format', FORMAT, 'state', 'queued', 'created', now,
    'epoch', epoch(), 'session', call.session, 'profile', call.profile, 'task', call.task, 'label', call.label, ...)
end
