-- Give up an environment that goes on running, so that another worker's next sweep attaches to it.
---@param lease string
---@param environment_id string
---@return Nothing.

if read_field(key('environment', environment_id), 'holder') == lease then
  redis.call('HSET', key('environment', environment_id), 'holder', '')
  redis.call('ZADD', key('environments'), 'XX', 'LT', now, environment_id)
end
