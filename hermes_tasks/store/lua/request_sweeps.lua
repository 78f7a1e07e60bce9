-- uses: routing
-- A tick of beat: sends each live worker a sweep, unless another beat has just done so.
local spacing_ms = tonumber(ARGV[2])

for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), now, '+inf')) do
  local worker = fields(key('lease', lease), 'queue', 'swept')
  if worker.queue and now - (worker.swept or 0) >= spacing_ms then
    redis.call('HSET', key('lease', lease), 'swept', now)
    push_task(worker.queue, 'sweep', draw_fence(), '{}')
  end
end
