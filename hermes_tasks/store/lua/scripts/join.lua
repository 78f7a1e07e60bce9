-- Give a worker a new lease, and publish its manifest.
---@uses reaper, migration
---@param identity string  A `WorkerIdentity` as JSON.
---@param manifest string  A `WorkerManifest` as JSON.
---@param had_lease boolean  True if the worker is joining again after it lost its lease.
---@param earlier_workers string  For `migrate`, as JSON.
---@return The lease, or nil while a worker of an earlier format is alive.

-- A worker's name is locked in its state folder, so an earlier lease with the same worker id is certainly
-- dead. `seat` is the stored name of the worker id.
local function remove_earlier_leases(worker_id)
  for _, other_lease in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
    local _, other_id = skip_newer_format(read_field, key('lease', other_lease), 'seat')
    if other_id == worker_id then
      await_successor(other_lease)
      remove_worker(other_lease)
    end
  end
end

local function join()
  local worker = cjson.decode(identity)
  current_epoch() -- this refuses a broker of a newer format before anything is written
  remove_earlier_leases(worker.worker_id)
  if has_older_worker() then
    return false
  end
  migrate(cjson.decode(earlier_workers))
  -- If Redis has been emptied, the other workers are about to rejoin too, and to report the files that they
  -- hold.
  if had_lease and redis.call('EXISTS', key('offers')) == 0 then
    redis.call('SET', key('awaited', 'fleet', 'all'), 1, 'PX', TIMINGS_MS.lease)
  end
  local lease = worker.name .. '.' .. next_token()
  write_with_ttl('HSET', key('lease', lease), SESSION_TTL, 'format', FORMAT, 'name', worker.name,
    'seat', worker.worker_id, 'queue', worker.queue, 'host', worker.host, 'pid', worker.pid, 'started', now,
    'guest_code', worker.guest_code)
  redis.call('HSETNX', key('guest_code'), 'first:' .. worker.guest_code, now)
  write_with_ttl('HSET', key('guest_code'), SESSION_TTL, 'last:' .. worker.guest_code, now)
  write_with_ttl('ZADD', key('leases'), SESSION_TTL, now + TIMINGS_MS.lease, lease)
  publish_manifest(lease, cjson.decode(manifest))
  sweep('+inf')
  return lease
end

local reply = join()
admit_pending()
return reply
