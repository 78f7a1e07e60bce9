-- uses: routing budget
-- Which calls may go to a worker. One that is past a limit on concurrency waits here, with no message and no thread,
-- so no flood can fill a queue that another profile needs. A session's calls take their turns in order, and a
-- profile's sessions take theirs in rotation.

local MINUTE_MS, LARGE_BYTES = 60000, 16 * 1024
local profiles_to_admit = {}

local function profile_scope(profile)
  return {name = key('profile', profile), limits = limits_of(profile), path = 'limits.'}
end

local function session_scope(call)
  return {name = key('session', call.session), limits = limits_of(call.profile).session, path = 'limits.session.'}
end

local function scopes_of(call)
  return {session_scope(call), profile_scope(call.profile)}
end

local function has_free_slot(scope)
  local admitted, most = scope.name .. ':admitted', scope.limits.concurrent_calls or math.huge
  if redis.call('SCARD', admitted) < most then
    return true
  end
  -- A record that expired unfinished must not hold its place for ever.
  local sample = redis.call('SRANDMEMBER', admitted)
  if sample and redis.call('EXISTS', key('call', sample)) == 0 then
    redis.call('SREM', admitted, sample)
  end
  return redis.call('SCARD', admitted) < most
end

local function must_wait(call)
  for _, scope in ipairs(scopes_of(call)) do
    if not has_free_slot(scope) then
      return true
    end
  end
  return redis.call('EXISTS', key('session', call.session, 'waiting')) == 1
end

-- Arguments stay in Redis until their call ends. The count of calls bounds the small ones.
local function has_room_for_arguments(call, scope)
  local large, most = scope.name .. ':large', scope.limits.argument_megabytes
  if call.size < LARGE_BYTES or not most then
    return true
  end
  local sample, total = redis.call('HRANDFIELD', large), call.size
  if sample and redis.call('EXISTS', key('call', sample)) == 0 then
    redis.call('HDEL', large, sample)
  end
  for _, size in ipairs(redis.call('HVALS', large)) do
    total = total + size
  end
  return total == call.size or total <= most * MIB
end

-- How long the first in line has waited is the best guess at how slowly the line moves.
local function estimate_wait(scope)
  local since = redis.call('ZRANGE', scope.name .. ':waiting', 0, 0, 'WITHSCORES')[2]
  return since and math.min(now - since / 1000, MINUTE_MS) or 0
end

-- Gives the limit that a new call is past, if there is one.
local function exceeded_limit(call, has_to_wait)
  for _, scope in ipairs(scopes_of(call)) do
    local rate, room = scope.limits.calls_per_minute, scope.limits.queued_calls
    local earliest = rate and redis.call('LINDEX', scope.name .. ':arrivals', rate - 1)
    if earliest and now - earliest < MINUTE_MS then
      return overload(scope.path .. 'calls_per_minute', rate, earliest + MINUTE_MS - now)
    end
    if has_to_wait and room and redis.call('ZCARD', scope.name .. ':waiting') >= room then
      return overload(scope.path .. 'queued_calls', room, estimate_wait(scope))
    end
    if not has_room_for_arguments(call, scope) then
      return overload(scope.path .. 'argument_megabytes', scope.limits.argument_megabytes, estimate_wait(scope))
    end
  end
end

local function request_slot(call)
  local scope = session_scope(call)
  if redis.call('EXISTS', scope.name .. ':waiting') == 1 and has_free_slot(scope) then
    write_with_ttl('ZADD', key('profile', call.profile, 'turns'), UNFINISHED_TTL, 'NX', next_token(), call.session)
  end
  profiles_to_admit[call.profile] = true
end

local function admit(id, call)
  for _, scope in ipairs(scopes_of(call)) do
    redis.call('ZREM', scope.name .. ':waiting', id)
    write_with_ttl('SADD', scope.name .. ':admitted', UNFINISHED_TTL, id)
  end
  dispatch(id, call)
end

local function accept(id, call, has_to_wait)
  for _, scope in ipairs(scopes_of(call)) do
    if scope.limits.calls_per_minute then
      write_with_ttl('LPUSH', scope.name .. ':arrivals', MINUTE_MS / 1000, now)
      redis.call('LTRIM', scope.name .. ':arrivals', 0, scope.limits.calls_per_minute - 1)
    end
    if has_to_wait then
      write_with_ttl('ZADD', scope.name .. ':waiting', UNFINISHED_TTL, next_token(), id)
    end
    if call.size >= LARGE_BYTES then
      write_with_ttl('HSET', scope.name .. ':large', UNFINISHED_TTL, id, call.size)
      redis.call('HSET', key('call', id), 'is_large', 1)
    end
  end
  if has_to_wait then
    recheck_later(id, call)
    request_slot(call)
  else
    admit(id, call)
  end
end

local function release_slot(id, call)
  for _, scope in ipairs(scopes_of(call)) do
    if redis.call('SREM', scope.name .. ':admitted', id) == 0 then
      redis.call('ZREM', scope.name .. ':waiting', id)
    end
    if call.is_large ~= false then -- a record that was not read may have been large
      redis.call('HDEL', scope.name .. ':large', id)
    end
  end
  request_slot(call)
end

local function admit_next_call(profile, session)
  local place = {profile = profile, session = session}
  local id = redis.call('ZRANGE', key('session', session, 'waiting'), 0, 0)[1]
  -- Past its budget, a session's calls wait until a result has been read or has grown old.
  if id and has_free_slot(session_scope(place)) and not exceeded_budget(place) then
    local call = queued_call(id)
    if call then
      admit(id, call)
    else
      release_slot(id, place)
    end
    request_slot(place)
  end
end

-- Last, so that a script which ends many calls admits none that it is about to end.
function epilogue()
  for profile in pairs(profiles_to_admit) do
    local turns = key('profile', profile, 'turns')
    while redis.call('EXISTS', turns) == 1 and has_free_slot(profile_scope(profile)) do
      skip_newer_format(admit_next_call, profile, redis.call('ZPOPMIN', turns)[1])
    end
  end
end
