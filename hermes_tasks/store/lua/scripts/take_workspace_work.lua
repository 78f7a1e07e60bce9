-- Read what the workers must do at a place. Work stays until it is reported as done, but is urgent only once.
---@uses epoch
---@param place string
---@return {1 if the place must be listed or else 0, the urgent work, a sample of all work}. Work is a flat
--     list of workspaces' names, each followed by what to do.

local BATCH_SIZE = 1000
local work_key, urgent = key('place', place, 'work'), {}

local must_list = (read_field(key('place', place), 'listed') or current_epoch()) ~= current_epoch()
for _, root in ipairs(redis.call('SPOP', key('place', place, 'urgent'), BATCH_SIZE)) do
  local work = redis.call('HGET', work_key, root)
  if work then
    table.insert(urgent, root)
    table.insert(urgent, work)
  end
end
return {must_list and 1 or 0, urgent, redis.call('HRANDFIELD', work_key, BATCH_SIZE, 'WITHVALUES')}
