-- uses: publishing routing sweeping
-- Renews a lease and sweeps. Gives the cancelled among its calls, since a published message can be missed,
-- or nothing if the lease has been reaped.
local lease = ARGV[2]

local profiles = redis.call('HGET', key('lease', lease), 'profiles')
if not profiles then
  return false
end
keep('ZADD', key('leases'), SESSION_TTL, now + LEASE_MS, lease)
redis.call('EXPIRE', key('lease', lease), SESSION_TTL)
redis.call('EXPIRE', key('offers'), SESSION_TTL)
for profile in pairs(cjson.decode(profiles)) do
  redis.call('EXPIRE', key('serving', profile), SESSION_TTL)
end
sweep(now)

local cancelled = {}
for _, id in ipairs(redis.call('SMEMBERS', key('lease', lease, 'calls'))) do
  local reason = redis.call('HGET', key('call', id), 'cancel')
  if reason then
    table.insert(cancelled, {id, reason})
  end
end
return cancelled
