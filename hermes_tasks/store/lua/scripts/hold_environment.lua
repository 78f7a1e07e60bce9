-- Make a worker an environment's holder, and schedule the environment's next check.
---@uses environments
---@param lease string
---@param environment_id string
---@param next_check_in number  In seconds.
---@param expires_in number?  The earliest that it can now expire, in seconds.
---@return A fencing token with which to attach to its guest, or nil if the worker may not act on it.

local environment = read_environment(environment_id, lease)
if not (environment and environment.is_ours) then
  return false
end
-- A call that waits for approval can keep it for longer than its maximum age.
local ttl = math.ceil(environment_ttl(environment))
write_with_ttl('HSET', key('environment', environment_id), ttl, 'holder', lease)
schedule_environment_check(environment, next_check_in)
if expires_in then
  local expiry = now + math.floor(expires_in * 1000)
  redis.call('ZADD', counted_environments_key(environment), 'XX', expiry, environment_id)
end
return next_token()
