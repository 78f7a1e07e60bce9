-- Record that an environment has been given what was pending at its start.
---@param environment_id string
---@param checkout_json string  A `Checkout`.
---@return Nothing.

if read_field(key('environment', environment_id), 'checkout') then
  redis.call('HSET', key('environment', environment_id), 'checkout', checkout_json)
end
