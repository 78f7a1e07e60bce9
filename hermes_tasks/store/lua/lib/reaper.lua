-- uses: manifest abort
-- Finding dead workers and stuck calls. Workers do it with each heartbeat, and so do beat and waiting clients.

local PULSE_SPACING_MS, GAPS_THAT_COUNT = 250, 2

-- A worker that is stopping in good order is likely to have a successor, for which calls are worth keeping.
local function await_successor(lease)
  for profile, served in pairs(cjson.decode(read_field(key('lease', lease), 'profiles') or '{}')) do
    redis.call('SET', key('awaited', 'profile', profile), 1, 'PX', TIMINGS_MS.no_worker_timeout)
    redis.call('SET', key('awaited', 'place', served.place), 1, 'PX', TIMINGS_MS.unreachable_timeout)
  end
end

local function lose(id)
  if read_field(key('call', id), 'state') == 'running' then
    end_call(id, 'lost', 'worker_lost')
  end
end

local function send_elsewhere(id)
  local call = queued_call(id)
  if call then
    dispatch(id, call)
  end
end

-- Until a worker attaches to them, nobody hears of their background processes.
local function make_due(lease)
  for _, id in ipairs(redis.call('ZRANGE', key('environments'), 0, -1)) do
    local has_processes = redis.call('EXISTS', key('processes', id)) == 1
    if has_processes and redis.pcall('HGET', key('environment', id), 'holder') == lease then
      redis.call('ZADD', key('environments'), 'LT', now, id)
    end
  end
end

local function remove_worker(lease)
  local _, queue = isolated(read_field, key('lease', lease), 'queue')
  isolated(withdraw, lease)
  isolated(make_due, lease)
  for _, id in ipairs(redis.pcall('SMEMBERS', key('lease', lease, 'calls'))) do
    skip_newer_format(run_or_abort, lose, id, lease)
  end
  redis.call('ZREM', key('leases'), lease)
  redis.call('DEL', key('lease', lease), key('lease', lease, 'calls'))
  if not queue then
    return
  end
  local messages = redis.call('LRANGE', queue, 0, -1)
  redis.call('DEL', queue)
  for index = #messages, 1, -1 do
    skip_newer_format(function() send_elsewhere(cjson.decode(messages[index]).headers.id) end)
  end
end

-- After a gap, Redis itself may have been away, and every worker gets a whole lease in which to come back.
-- Gap after gap with no heartbeat only means that nobody looks often. Gives the time since which it has been steady.
local function reap_if_steady()
  epoch()
  local pulse = read_fields(key('pulse'), 'last', 'since')
  local quiet = pulse.last and math.abs(now - pulse.last) or math.huge
  local was_away = quiet > TIMINGS_MS.outage_gap and redis.call('HINCRBY', key('pulse'), 'gaps', 1) <= GAPS_THAT_COUNT
  local since = not was_away and tonumber(pulse.since) or now
  if quiet >= PULSE_SPACING_MS then -- a write costs a wait for the disk
    write_with_ttl('HSET', key('pulse'), RESULT_TTL, 'last', now, 'since', since)
  end
  if now - since >= TIMINGS_MS.lease then
    for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '-inf', now)) do
      skip_newer_format(remove_worker, lease)
    end
  end
  return since
end

local function reap()
  local done, since = isolated(reap_if_steady)
  if not done then
    redis.call('DEL', key('pulse')) -- it may be the cause, and is made again
  end
  return since or now
end

local function give_up(id, reason)
  local call = queued_call(id)
  if call and not end_if_stale(id, call) then
    release_idempotency_key(id)
    end_call(id, 'error', reason)
  end
end

-- The session stays bound to its files. Only its calls end.
local function strand(id, call)
  local session = key('session', call.session)
  if read_field(session, 'token') then
    redis.call('HSET', session, 'stranded', 1)
  end
  redis.call('ZREM', key('profile', call.profile, 'environments'), read_field(session, 'environment') or '')
  give_up(id, 'workspace_unreachable')
  for _, other in ipairs(redis.call('SMEMBERS', session .. ':calls')) do
    skip_newer_format(give_up, other, 'workspace_unreachable')
  end
end

local function has_waited_enough(call, place, steady_since)
  local timeout = read_field(key('session', call.session), 'stranded') and TIMINGS_MS.no_worker_timeout or TIMINGS_MS.unreachable_timeout
  return tonumber(call.parked) and now - math.max(call.parked, steady_since) >= timeout
    and not is_awaited('place', place)
end

-- A queue is first in, first out, so a message has left it if the oldest one there is newer.
local function message_is_gone(call)
  local oldest = redis.call('LINDEX', call.queue, -1)
  local _, sent = pcall(function() return cjson.decode(oldest).headers.sent end)
  return not oldest or (tonumber(sent) or 0) > tonumber(call.sent)
end

local function advance(id, steady_since)
  local call = queued_call(id)
  if not call then
    redis.call('ZREM', key('queued'), id)
  elseif end_if_stale(id, call) then
    return
  elseif #live_workers(call.profile) == 0 then
    if now - math.max(call.created, steady_since) >= TIMINGS_MS.no_worker_timeout and not is_awaited('profile', call.profile) then
      give_up(id, 'no_worker')
    else
      recheck_later(id, call)
    end
  elseif not call.queue then
    request_slot(call) -- its limits may have been raised
    recheck_later(id, call)
  else
    local queue, place = choose_queue(call)
    if not queue and has_waited_enough(call, place, steady_since) then
      strand(id, call)
    elseif queue ~= call.queue or (now - call.sent >= TIMINGS_MS.resend_after and message_is_gone(call)) then
      dispatch(id, call)
    else
      recheck_later(id, call)
    end
  end
end

local function examine(id, steady_since)
  run_or_abort(advance, id, '', steady_since)
end

local function sweep(due)
  local steady_since = reap()
  expire_ledgers()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('queued'), '-inf', due, 'LIMIT', 0, 1000)) do
    if not skip_newer_format(examine, id, steady_since) then
      redis.call('ZADD', key('queued'), now + TIMINGS_MS.recheck_interval, id)
    end
  end
end
