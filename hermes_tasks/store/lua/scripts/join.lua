-- uses: reaper migration
-- Gives a worker a new lease and publishes its profiles. Gives nothing while a worker of an earlier format is alive.
local worker, had_lease = cjson.decode(ARGV[2]), ARGV[4] == '1'
local lease = worker.name .. '.' .. next_token()

epoch() -- a broker of a later format is refused before anything is written

-- A name is locked in its state folder, so an earlier holder of the same name there is certainly dead.
for _, other in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
  if select(2, skip_newer_format(read_field, key('lease', other), 'seat')) == worker.worker_id then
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
write_with_ttl('HSET', key('lease', lease), SESSION_TTL, 'format', FORMAT, 'name', worker.name, 'seat', worker.worker_id,
  'queue', worker.queue, 'host', worker.host, 'pid', worker.pid, 'started', now)
write_with_ttl('ZADD', key('leases'), SESSION_TTL, now + TIMINGS_MS.lease, lease)
publish(lease, cjson.decode(ARGV[3]))
sweep('+inf')
return lease
