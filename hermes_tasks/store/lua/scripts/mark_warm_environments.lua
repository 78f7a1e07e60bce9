-- Mark the environments in a worker's warm pool, so that no sweep takes them for orphans. They have no
-- session, and so no record.
---@uses placement
---@param lease string
---@param ready_count number  How many of them are ready, for `status`.
---@param environment_ids string[]
---@return Nothing.

-- `spare` is the stored name for a warm environment.
for _, id in ipairs(environment_ids) do
  redis.call('SET', key('spare', id), lease, 'PX', TIMINGS_MS.abandoned_after)
end
if lease_exists(lease) then
  redis.call('HSET', key('lease', lease), 'warm', ready_count)
end
