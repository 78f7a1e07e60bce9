-- uses: reaper
-- A tick of beat: reaps the dead workers, and sends each live one a sweep unless another beat has just done so.
local spacing_ms = tonumber(ARGV[2])

local function request_sweep(lease)
  local worker = read_fields(key('lease', lease), 'queue', 'swept')
  if worker.queue and now - (worker.swept or 0) >= spacing_ms then
    redis.call('HSET', key('lease', lease), 'swept', now)
    push_task(worker.queue, 'sweep', next_token(), '{}')
  end
end

isolated(sweep, now)
write_with_ttl('HSET', key('pulse'), RESULT_TTL, 'beat', now) -- for `doctor`
for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), now, '+inf')) do
  skip_newer_format(request_sweep, lease)
end
