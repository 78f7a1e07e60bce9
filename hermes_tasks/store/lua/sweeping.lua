-- Finding dead workers and stuck calls. Workers do it with each heartbeat, and so do waiting clients.

local PULSE_GAP_MS = 3000
local NO_WORKER_MS, UNREACHABLE_MS, RESEND_MS = 5000, 30000, 2000

local function remove_worker(lease, expected_back)
  local worker = fields(key('lease', lease), 'queue')
  withdraw(lease)
  for _, id in ipairs(redis.call('SMEMBERS', key('lease', lease, 'calls'))) do
    if redis.call('HGET', key('call', id), 'state') == 'running' then
      end_call(id, 'lost', 'worker_lost')
    end
  end
  redis.call('ZREM', key('leases'), lease)
  redis.call('DEL', key('lease', lease), key('lease', lease, 'calls'))
  if not worker.queue then
    return
  end
  local messages = redis.call('LRANGE', worker.queue, 0, -1)
  redis.call('DEL', worker.queue)
  for index = #messages, 1, -1 do
    local id = cjson.decode(messages[index]).headers.id
    local call = queued_call(id)
    if call then
      if expected_back then
        redis.call('HSET', key('call', id), 'waiting', now)
      end
      dispatch(id, call)
    end
  end
end

-- After a gap, Redis itself may have been away, and every worker gets a whole lease in which to come back.
-- Gives the time since which it has been steady.
local function reap()
  local pulse = fields(key('pulse'), 'last', 'since')
  local since = (pulse.last and now - pulse.last <= PULSE_GAP_MS) and tonumber(pulse.since) or now
  keep('HSET', key('pulse'), RESULT_TTL, 'last', now, 'since', since)
  if now - since >= LEASE_MS then
    for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '-inf', now)) do
      remove_worker(lease)
    end
  end
  return since
end

-- It did not run, and might if asked for again, so its idempotency key is given back.
local function give_up(id, reason)
  local idempotency = redis.call('HGET', key('call', id), 'idempotency')
  if idempotency then
    redis.call('HDEL', key('call', id), 'idempotency')
    redis.call('DEL', idempotency)
  end
  end_call(id, 'error', reason)
end

local function abandon_workspace(id, session)
  give_up(id, 'workspace_unreachable')
  for _, other in ipairs(redis.call('SMEMBERS', key('session', session, 'calls'))) do
    if queued_call(other) then
      give_up(other, 'workspace_unreachable')
    end
  end
  if redis.call('HDEL', key('session', session), 'place', 'destination', 'owner', 'environment') > 0 then
    redis.call('HSET', key('session', session), 'ended', 'unreachable')
  end
end

-- A queue is first in, first out, so a message has left it if the oldest one there is newer.
local function message_is_gone(call)
  local oldest = redis.call('LINDEX', call.queue, -1)
  return not oldest or (tonumber(cjson.decode(oldest).headers.sent) or 0) > tonumber(call.sent)
end

local function examine(id, steady_since)
  local call = queued_call(id)
  if not call then
    redis.call('ZREM', key('queued'), id)
  elseif call.deadline and now >= tonumber(call.deadline) then
    end_call(id, 'timeout', 'deadline')
  elseif #live_workers(call.profile) == 0 then
    if now - math.max(call.waiting, steady_since) >= NO_WORKER_MS then
      give_up(id, 'no_worker')
    else
      recheck_later(id, call)
    end
  else
    local queue = choose_queue(call)
    if not queue and tonumber(call.parked) and now - call.parked >= UNREACHABLE_MS then
      abandon_workspace(id, call.session)
    elseif queue ~= call.queue or (now - call.sent >= RESEND_MS and message_is_gone(call)) then
      dispatch(id, call)
    else
      recheck_later(id, call)
    end
  end
end

local function sweep(due)
  local steady_since = reap()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('queued'), '-inf', due, 'LIMIT', 0, 500)) do
    examine(id, steady_since)
  end
end
