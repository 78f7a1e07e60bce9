-- Run one tick of beat: sweep, and send each live worker a `sweep` task for its environments.
---@uses reaper, summaries
---@param min_interval_ms number  A worker that got a task more recently, from any beat, gets none.
---@return Nothing.

local function send_sweep_task(lease)
  local worker = read_fields(key('lease', lease), 'queue', 'swept')
  if worker.queue and now - (worker.swept or 0) >= min_interval_ms then
    redis.call('HSET', key('lease', lease), 'swept', now)
    push_task(worker.queue, 'sweep', next_token(), '{}')
  end
end

local MAX_SUMMARIES_CHECKED = 100

run_isolated(sweep, now)
run_isolated(remove_expired_summaries, MAX_SUMMARIES_CHECKED)
write_with_ttl('HSET', key('pulse'), RESULT_TTL, 'beat', now) -- for `doctor`
for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), now, '+inf')) do
  skip_newer_format(send_sweep_task, lease)
end
admit_pending()
