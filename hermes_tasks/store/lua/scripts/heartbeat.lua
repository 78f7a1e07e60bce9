-- Renew a worker's lease, and sweep.
---@uses deletions, granting, reaper
---@param lease string
---@param store_state string  The health of the worker's snapshot store.
---@param store_status string  More on that store, as JSON.
---@return {{{call id, why it is cancelled or ""}, ...}, {place, ...}, 1 or 0}: the calls that are running under
--     the lease, the worker's places that have work on workspaces, and whether its store has sessions to
--     delete. The reasons are repeated here because a published message can be missed. The reply is nil if the
--     lease has been reaped.

-- Renew the keys of the worker's profiles, and return its places that have work.
local function renew_profiles(profiles)
  local is_checked, places_with_work = {[UNREACHED] = true}, {}
  for profile, served in pairs(profiles) do
    redis.call('EXPIRE', key('serving', profile), SESSION_TTL)
    redis.call('EXPIRE', key('seats', profile), SESSION_TTL)
    local place_key = key('place', served.place)
    local _, listed_in = run_isolated(redis.call, 'HGET', place_key, 'listed')
    if not is_checked[served.place] then
      local must_list = (listed_in or current_epoch()) ~= current_epoch()
      if must_list or redis.call('EXISTS', place_key .. ':work') == 1 then
        table.insert(places_with_work, served.place)
      end
      is_checked[served.place] = true
    end
  end
  return places_with_work
end

local function list_running_calls()
  local running = {}
  local is_intact, ids = run_isolated(redis.call, 'SMEMBERS', key('lease', lease, 'calls'))
  if not is_intact then -- the worker then stops its calls, and can claim others
    redis.call('DEL', key('lease', lease, 'calls'))
  end
  for _, id in ipairs(ids or {}) do
    local is_readable, call = skip_newer_format(read_fields, key('call', id), 'state', 'cancel')
    if is_readable then
      -- If a call's record is gone, nothing else could cancel the call.
      local reason = call.cancel or (call.state and '' or 'broker_reset')
      table.insert(running, {id, reason})
    end
  end
  return running
end

local function has_deletions()
  local store = read_field(key('lease', lease), 'store') or ''
  return store ~= '' and is_behind(store, '+')
end

local function heartbeat()
  local _, profiles = run_isolated(read_field, key('lease', lease), 'profiles')
  if not profiles then
    return false
  end
  write_with_ttl('ZADD', key('leases'), SESSION_TTL, now + TIMINGS_MS.lease, lease)
  redis.call('HSET', key('lease', lease), 'store_state', store_state, 'store_status', store_status)
  local renewed_keys = {key('lease', lease), key('offers'), key('limits'), key('grants'), key('broker')}
  for _, renewed_key in ipairs(renewed_keys) do
    redis.call('EXPIRE', renewed_key, SESSION_TTL)
  end
  local places_with_work = renew_profiles(cjson.decode(profiles))
  run_isolated(sweep, now)
  run_isolated(settle_granted_requests)
  redis.call('HDEL', key('pulse'), 'gaps') -- see `reap_if_steady`
  local _, must_delete = run_isolated(has_deletions)
  return {list_running_calls(), places_with_work, must_delete and 1 or 0}
end

local reply = heartbeat()
admit_pending()
return reply
