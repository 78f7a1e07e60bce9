-- Record a running background process, so that it can be reported as lost if its environment is.
---@uses processes
---@param environment_id string
---@param process_id string
---@param start_json string  What `lose_process` needs.
---@return Nothing.

local MAX_RUNNING_PROCESSES = 1024 -- in one environment, however many its guest reports
local environment_key, running_key = key('environment', environment_id), key('processes', environment_id)

if redis.call('EXISTS', environment_key) == 0 then
  lose_process(cjson.decode(start_json))
elseif redis.call('HLEN', running_key) < MAX_RUNNING_PROCESSES then
  write_with_ttl('HSET', running_key, redis.call('TTL', environment_key), process_id, start_json)
end
