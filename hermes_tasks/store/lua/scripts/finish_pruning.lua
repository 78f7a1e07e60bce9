-- Record how a worker's pruning has ended, and when the next is due.
---@param store_id string
---@param lease string
---@param report_json string?  A `PruningReport`, if it ran to its end.
---@param failure string?  Otherwise, why it did not.
---@return Nothing.

local record_key = key('pruning', store_id)
if read_field(record_key, 'holder') ~= lease then -- it was taken over, or Redis has been emptied
  return
end
redis.call('HDEL', record_key, 'holder')
if report_json then
  redis.call('HSET', record_key, 'report', report_json, 'completed', now,
    'due', now + math.floor(TIMINGS_MS.pruning_interval))
  redis.call('HDEL', record_key, 'failure')
else
  redis.call('HSET', record_key, 'failure', failure, 'due', now + math.floor(TIMINGS_MS.pruning_interval / 10))
  redis.call('HDEL', record_key, 'seat') -- another worker may do better
end
