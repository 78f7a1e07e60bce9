-- uses: reaper
-- Renews a lease and sweeps. Gives the calls that are down as running under it, each with why it is cancelled, since
-- a published message can be missed, and then the places where it has work to do on workspaces.
-- Gives nothing if the lease has been reaped.
local lease = ARGV[2]

local _, profiles = isolated(read_field, key('lease', lease), 'profiles')
if not profiles then
  return false
end
write_with_ttl('ZADD', key('leases'), SESSION_TTL, now + TIMINGS_MS.lease, lease)
for _, name in ipairs({key('lease', lease), key('offers'), key('limits'), key('grants'), key('broker')}) do
  redis.call('EXPIRE', name, SESSION_TTL)
end
local seen, places = {[UNREACHED] = true}, {}
for profile, served in pairs(cjson.decode(profiles)) do
  redis.call('EXPIRE', key('serving', profile), SESSION_TTL)
  redis.call('EXPIRE', key('seats', profile), SESSION_TTL)
  local place = key('place', served.place)
  local _, listed = isolated(redis.call, 'HGET', place, 'listed')
  if not seen[served.place] and ((listed or epoch()) ~= epoch() or redis.call('EXISTS', place .. ':work') == 1) then
    table.insert(places, served.place)
  end
  seen[served.place] = true
end
isolated(sweep, now)
redis.call('HDEL', key('pulse'), 'gaps')

local running = {}
local is_whole, ids = isolated(redis.call, 'SMEMBERS', key('lease', lease, 'calls'))
if not is_whole then -- the worker then stops its calls, and can claim others
  redis.call('DEL', key('lease', lease, 'calls'))
end
for _, id in ipairs(ids or {}) do
  local is_readable, call = skip_newer_format(read_fields, key('call', id), 'state', 'cancel')
  if is_readable then -- with its record gone, nothing else could cancel a call
    table.insert(running, {id, call.cancel or (call.state and '' or 'broker_reset')})
  end
end
return {running, places}
