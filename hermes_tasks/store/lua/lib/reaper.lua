-- Removes dead workers, and moves stuck calls on or ends them.
--
-- No single process does this. Workers do it with each heartbeat, and so do beat and the clients that wait
-- for a call. `steady_since` is the time since which Redis has been in service without a gap. Timeouts count
-- from then at the earliest, so that an outage of Redis does not make workers look dead.
---@uses manifest, abort, recovery

-- Have calls wait for a while for the successor of a worker that stops in good order.
local function await_successor(lease)
  for profile, served in pairs(cjson.decode(read_field(key('lease', lease), 'profiles') or '{}')) do
    redis.call('SET', key('awaited', 'profile', profile), 1, 'PX', TIMINGS_MS.no_worker_timeout)
    redis.call('SET', key('awaited', 'place', served.place), 1, 'PX', TIMINGS_MS.unreachable_timeout)
  end
end

-- Remove a worker's lease and queue. Its running calls are orphaned or lost, and its queued calls are routed
-- again.
local function remove_worker(lease)
  -- Until a worker attaches to an environment, nobody learns of a background process's end or saves its
  -- files. So have the next sweep do that.
  local function needs_worker(id)
    local root = cjson.decode(read_field(key('environment', id), 'facts')).session
    local head = read_head(root)
    return redis.call('EXISTS', key('processes', id)) == 1 or (head.used and head.portable)
  end

  local function check_environments_soon(holder)
    for _, id in ipairs(redis.call('ZRANGE', key('environments'), 0, -1)) do
      if redis.pcall('HGET', key('environment', id), 'holder') == holder and needs_worker(id) then
        redis.call('ZADD', key('environments'), 'LT', now, id)
      end
    end
  end

  local function orphan_or_lose(id)
    local call = read_running_call(id)
    if call and not orphan_call(id, call) then
      lose_call(id, call, 'worker_lost')
    end
  end

  local function route_again(message)
    local id = cjson.decode(message).headers.id
    local call = read_queued_call(id)
    if call then
      dispatch(id, call)
    end
  end

  local _, queue = run_isolated(read_field, key('lease', lease), 'queue')
  run_isolated(withdraw_manifest, lease)
  run_isolated(check_environments_soon, lease)
  for _, id in ipairs(redis.pcall('SMEMBERS', key('lease', lease, 'calls'))) do
    skip_newer_format(run_or_abort, orphan_or_lose, id, lease)
  end
  redis.call('ZREM', key('leases'), lease)
  redis.call('DEL', key('lease', lease), key('lease', lease, 'calls'))
  if not queue then
    return
  end
  local messages = redis.call('LRANGE', queue, 0, -1)
  redis.call('DEL', queue)
  for index = #messages, 1, -1 do -- oldest first
    skip_newer_format(function() route_again(messages[index]) end)
  end
end

-- Remove the workers whose leases have lapsed, and return `steady_since`.
--
-- A long gap since the last check may mean that Redis was down, so every worker then gets a whole lease in
-- which to come back. Several gaps with no heartbeat between them only mean that checks are rare, and do not
-- count.
local function reap_if_steady()
  local MIN_WRITE_INTERVAL_MS, MAX_COUNTED_GAPS = 250, 2
  current_epoch() -- this deletes `pulse` if Redis has restarted
  local checks = read_fields(key('pulse'), 'last', 'since')
  local gap = checks.last and math.abs(now - checks.last) or math.huge
  local was_down = gap > TIMINGS_MS.outage_gap
    and redis.call('HINCRBY', key('pulse'), 'gaps', 1) <= MAX_COUNTED_GAPS
  local steady_since = now
  if not was_down then
    steady_since = tonumber(checks.since) or now
  end
  if gap >= MIN_WRITE_INTERVAL_MS then -- each write waits for the disk
    write_with_ttl('HSET', key('pulse'), RESULT_TTL, 'last', now, 'since', steady_since)
  end
  if now - steady_since >= TIMINGS_MS.lease then
    for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '-inf', now)) do
      skip_newer_format(remove_worker, lease)
    end
  end
  return steady_since
end

-- The same, but a failure does not fail the script.
local function reap_dead_workers()
  local succeeded, steady_since = run_isolated(reap_if_steady)
  if not succeeded then
    redis.call('DEL', key('pulse')) -- it may be the damaged key, and the next check writes it again
  end
  return steady_since or now
end

-- Return whether a call cleans up after a closed session that still has running calls.
local function must_stop_orphans(id, call)
  if not string.find(read_field(key('call', id), 'operation') or '', '^close') then
    return false
  end
  local root = string.match(call.session, '^[^.]*') -- a closed root's record has moved to `<root>.<token>`
  for _, other_id in ipairs(redis.call('SMEMBERS', key('session', root, 'calls'))) do
    if redis.pcall('HGET', key('call', other_id), 'closed_by') == id then
      return true
    end
  end
  return false
end

-- End a queued call that no worker can run. One that has been approved waits until its `queue_timeout`, and
-- one that closes a session waits for as long as the session's orphans do.
local function fail_queued_call(id, reason)
  local REFUSALS = {deny = 'approval_denied', timeout = 'approval_timeout'}
  local call = read_queued_call(id)
  local refusal = call and call.resumed and REFUSALS[read_field(key('approval', id), 'choice')]
  if not call or end_if_stale(id, call) then
    return
  elseif refusal then
    end_call(id, 'denied', refusal)
  elseif call.resumed or must_stop_orphans(id, call) then
    schedule_check(id, call)
  else
    release_idempotency_key(id)
    end_call(id, 'error', reason)
  end
end

-- Fail the queued calls of a session whose files no live worker reaches. The session stays bound to its
-- files, and its later calls fail sooner. Its environment stops counting against the profile's limit.
local function strand_session(id, call)
  local record_key = key('session', call.session)
  if read_field(record_key, 'token') then
    redis.call('HSET', record_key, 'stranded', 1)
  end
  local environment_id = read_field(record_key, 'environment') or ''
  redis.call('ZREM', key('profile', call.profile, 'environments'), environment_id)
  fail_queued_call(id, 'workspace_unreachable')
  for _, other_id in ipairs(redis.call('SMEMBERS', record_key .. ':calls')) do
    skip_newer_format(fail_queued_call, other_id, 'workspace_unreachable')
  end
end

-- Return whether a call has waited long enough for a worker at its files' place.
local function has_waited_too_long(call, place, steady_since)
  local timeout = TIMINGS_MS.unreachable_timeout
  if read_field(key('session', call.session), 'stranded') then
    timeout = TIMINGS_MS.no_worker_timeout
  end
  return tonumber(call.parked) and now - math.max(call.parked, steady_since) >= timeout
    and not is_awaited('place', place)
end

-- End a queued or orphaned call, send it again, or schedule its next check.
local function advance_queued_call(id, steady_since)
  local call = read_queued_call(id)
  if not call then
    local other = read_fields(key('call', id), 'state', 'lease')
    if other.lease == '' then
      advance_orphan(id, read_running_call(id))
      return
    end
    redis.call('ZREM', key('queued'), id)
    if other.state == 'awaiting' then
      advance_awaiting_call(id)
    end
  elseif end_if_stale(id, call) then
    return
  elseif #list_live_workers(call.profile) == 0 then
    local waited = now - math.max(call.created, steady_since)
    if waited >= TIMINGS_MS.no_worker_timeout and not is_awaited('profile', call.profile) then
      fail_queued_call(id, 'no_worker')
    else
      schedule_check(id, call)
    end
  elseif not call.queue then -- it waits for a slot, and the limits may have been raised
    request_slot(call)
    schedule_check(id, call)
  else
    local queue, place = choose_queue(call)
    if not queue and has_waited_too_long(call, place, steady_since) then
      strand_session(id, call)
    elseif needs_new_message(call, queue) then
      dispatch(id, call)
    else
      schedule_check(id, call)
    end
  end
end

-- The same, but abort the call if that fails.
local function check_call(id, steady_since)
  run_or_abort(advance_queued_call, id, '', steady_since)
end

-- Reap dead workers, expire ledger entries and approval requests, and check the queued calls that are due by
-- `due_by`. Pass '+inf' to check calls that are not due yet too, when the set of workers has changed.
local function sweep(due_by)
  local MAX_CALLS = 1000
  local steady_since = reap_dead_workers()
  expire_ledgers()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('approvals'), '-inf', now, 'LIMIT', 0, MAX_CALLS)) do
    if skip_newer_format(run_or_abort, time_out_request, id, '') then
      redis.call('ZREM', key('approvals'), id)
    end
  end
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('queued'), '-inf', due_by, 'LIMIT', 0, MAX_CALLS)) do
    if not skip_newer_format(check_call, id, steady_since) then
      redis.call('ZADD', key('queued'), now + TIMINGS_MS.recheck_interval, id)
    end
  end
end
