-- Give a running environment a new lifetime, maximum age and retention, and have the next sweep check it.
---@uses environments
---@param lease string
---@param environment_id string
---@param spec_json string  Its `EnvironmentSpec`, with the new times.
---@return 1, or 0 if the environment is gone or another worker holds it.

local record_key, spec = key('environment', environment_id), cjson.decode(spec_json)
local holder = read_field(record_key, 'holder')
if not holder or (holder ~= lease and lease_exists(holder)) then
  return 0
end
local ttl = environment_ttl(spec)
write_with_ttl('HSET', record_key, math.ceil(ttl), 'facts', spec_json)
redis.call('ZADD', key('environments'), 'XX', 'LT', now, environment_id)
if spec.persistent and read_field(key('session', spec.session), 'environment') == environment_id then
  retain_workspace(spec.session, ttl + spec.retention_seconds)
end
return 1
