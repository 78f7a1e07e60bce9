-- uses: sweeping formats
-- Gives a worker a new lease and publishes its profiles. Gives nothing while a worker of an earlier format is alive.
local worker, had_lease = cjson.decode(ARGV[2]), ARGV[4] == '1'
local lease = worker.name .. '.' .. draw_fence()

epoch() -- a broker of a later format is refused before anything is written

-- A name is locked in its state folder, so an earlier holder of the same name there is certainly dead.
for _, other in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
  if select(2, unless_newer(field, key('lease', other), 'seat')) == worker.seat then
    await_successor(other)
    remove_worker(other)
  end
end
if has_older_worker() then
  return false
end
migrate(cjson.decode(ARGV[5]))
-- After a wipe the other workers are about to come back too, and to say which files they hold.
if had_lease and redis.call('EXISTS', key('offers')) == 0 then
  redis.call('SET', key('awaited', 'fleet', 'all'), 1, 'PX', TIMINGS_MS.lease)
end
keep('HSET', key('lease', lease), SESSION_TTL, 'format', FORMAT, 'name', worker.name, 'seat', worker.seat,
  'queue', worker.queue, 'host', worker.host, 'pid', worker.pid, 'started', now)
keep('ZADD', key('leases'), SESSION_TTL, now + TIMINGS_MS.lease, lease)
publish(lease, cjson.decode(ARGV[3]))
sweep('+inf')
return lease
