-- Decides which calls may go to a worker now, which must wait, and which are refused.
--
-- A call needs a slot at two levels: its root session and its profile. Until it has both, it waits in Redis
-- with no Celery message and no thread, so that a flood of calls cannot fill a queue that others need. A
-- session's calls get their slots in order of arrival, and a profile's sessions get theirs in rotation.
--
-- Freeing a slot does not admit the next call. A script that includes this file must call `admit_pending`
-- as its last step, on every path. tests/store/test_scripts.py checks that.
---@uses routing, budget

local MINUTE_MS = 60000

-- The profiles in which this script may have freed a slot.
local profiles_to_admit = {}

-- A level has the prefix of its keys, its limits, and the path of those limits in the configuration.
local function profile_level(profile)
  return {prefix = key('profile', profile), limits = read_limits(profile), path = 'limits.'}
end

local function session_level(call)
  local limits = read_limits(call.profile).session
  return {prefix = key('session', call.session), limits = limits, path = 'limits.session.'}
end

local function call_levels(call)
  return {session_level(call), profile_level(call.profile)}
end

local function has_free_slot(level)
  local admitted, slots = level.prefix .. ':admitted', level.limits.concurrent_calls or math.huge
  if redis.call('SCARD', admitted) < slots then
    return true
  end
  -- A call whose record expired before it finished must not hold its slot for ever.
  local sample = redis.call('SRANDMEMBER', admitted)
  if sample and redis.call('EXISTS', key('call', sample)) == 0 then
    redis.call('SREM', admitted, sample)
  end
  return redis.call('SCARD', admitted) < slots
end

-- Return whether a new call lacks a slot, or would overtake an earlier call of its session.
local function must_wait(call)
  for _, level in ipairs(call_levels(call)) do
    if not has_free_slot(level) then
      return true
    end
  end
  return redis.call('EXISTS', key('session', call.session, 'waiting')) == 1
end

-- Arguments stay in Redis until their call ends. Only large ones are added up, since the limits on the
-- number of calls bound the small ones. The first large call always fits.
local function has_room_for_arguments(call, level)
  local large, max_megabytes = level.prefix .. ':large', level.limits.argument_megabytes
  if call.size < LARGE_BYTES or not max_megabytes then
    return true
  end
  local sample, total = redis.call('HRANDFIELD', large), call.size
  if sample and redis.call('EXISTS', key('call', sample)) == 0 then
    redis.call('HDEL', large, sample)
  end
  for _, size in ipairs(redis.call('HVALS', large)) do
    total = total + size
  end
  return total == call.size or total <= max_megabytes * MIB
end

-- Estimate in milliseconds when a retry may succeed, from how long the oldest waiting call has waited.
local function estimate_wait(level)
  local since_microseconds = redis.call('ZRANGE', level.prefix .. ':waiting', 0, 0, 'WITHSCORES')[2]
  return since_microseconds and math.min(now - since_microseconds / 1000, MINUTE_MS) or 0
end

-- Return the limit that a new call would exceed, or nil.
local function exceeded_call_limit(call, has_to_wait)
  for _, level in ipairs(call_levels(call)) do
    local limits = level.limits
    local rate, max_waiting = limits.calls_per_minute, limits.queued_calls
    local earliest = rate and redis.call('LINDEX', level.prefix .. ':arrivals', rate - 1)
    if earliest and now - earliest < MINUTE_MS then
      return describe_limit(level.path .. 'calls_per_minute', rate, earliest + MINUTE_MS - now)
    end
    if has_to_wait and max_waiting and redis.call('ZCARD', level.prefix .. ':waiting') >= max_waiting then
      return describe_limit(level.path .. 'queued_calls', max_waiting, estimate_wait(level))
    end
    if not has_room_for_arguments(call, level) then
      local path = level.path .. 'argument_megabytes'
      return describe_limit(path, limits.argument_megabytes, estimate_wait(level))
    end
  end
end

-- Put the call's session in line for a slot of the profile, if the session has a waiting call and a free
-- slot of its own. Either way, have `admit_pending` check the profile.
local function request_slot(call)
  local level = session_level(call)
  if redis.call('EXISTS', level.prefix .. ':waiting') == 1 and has_free_slot(level) then
    local line = key('profile', call.profile, 'turns')
    write_with_ttl('ZADD', line, UNFINISHED_TTL, 'NX', next_token(), call.session)
  end
  profiles_to_admit[call.profile] = true
end

-- Give the call its slots, and send it to a worker.
local function admit_call(id, call)
  for _, level in ipairs(call_levels(call)) do
    redis.call('ZREM', level.prefix .. ':waiting', id)
    write_with_ttl('SADD', level.prefix .. ':admitted', UNFINISHED_TTL, id)
  end
  dispatch(id, call)
end

-- Count a new call against the limits, and then admit it or put it in line.
local function accept_call(id, call, has_to_wait)
  for _, level in ipairs(call_levels(call)) do
    if level.limits.calls_per_minute then
      write_with_ttl('LPUSH', level.prefix .. ':arrivals', MINUTE_MS / 1000, now)
      redis.call('LTRIM', level.prefix .. ':arrivals', 0, level.limits.calls_per_minute - 1)
    end
    if has_to_wait then
      write_with_ttl('ZADD', level.prefix .. ':waiting', UNFINISHED_TTL, next_token(), id)
    end
    if call.size >= LARGE_BYTES then
      write_with_ttl('HSET', level.prefix .. ':large', UNFINISHED_TTL, id, call.size)
      redis.call('HSET', key('call', id), 'is_large', 1)
    end
  end
  if has_to_wait then
    schedule_check(id, call)
    request_slot(call)
  else
    admit_call(id, call)
  end
end

-- Free the slots of a call that waits for a person or a gateway.
local function vacate_slots(id, call)
  for _, level in ipairs(call_levels(call)) do
    redis.call('SREM', level.prefix .. ':admitted', id)
  end
  request_slot(call)
end

-- Free the slots of a call that has ended, or take it out of the line.
local function release_slot(id, call)
  for _, level in ipairs(call_levels(call)) do
    if redis.call('SREM', level.prefix .. ':admitted', id) == 0 then
      redis.call('ZREM', level.prefix .. ':waiting', id)
    end
    if call.is_large ~= false then -- nil means that the field was not read, so the call may be large
      redis.call('HDEL', level.prefix .. ':large', id)
    end
  end
  request_slot(call)
end

-- Admit a session's oldest waiting call, and put the session back in line for its next one.
local function admit_next_call(profile, root)
  local account = {profile = profile, session = root}
  local id = redis.call('ZRANGE', key('session', root, 'waiting'), 0, 0)[1]
  -- While a session is over its storage budget, its calls wait until a result has been read or is old.
  if id and has_free_slot(session_level(account)) and not exceeded_budget(account) then
    local call = read_queued_call(id)
    if call then
      admit_call(id, call)
    else
      release_slot(id, account)
    end
    request_slot(account)
  end
end

-- Admit waiting calls into the slots that this script has freed. It comes last, so that a script which ends
-- many calls does not admit one that it is about to end. A failure here does not fail the script.
local function admit_pending()
  run_isolated(function()
    for profile in pairs(profiles_to_admit) do
      local line = key('profile', profile, 'turns')
      while redis.call('EXISTS', line) == 1 and has_free_slot(profile_level(profile)) do
        skip_newer_format(admit_next_call, profile, redis.call('ZPOPMIN', line)[1])
      end
    end
  end)
end
