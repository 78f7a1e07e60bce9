-- Write the record of an environment that a worker is about to create.
---@uses environments
---@param lease string
---@param spec_json string  An `EnvironmentSpec`.
---@param destination string
---@return {'reserved', a fencing token}, {'overloaded', the exceeded limit as JSON}, or {'elsewhere'} if the
--     session's files are at another place.

local spec = cjson.decode(spec_json)
local counted_key = counted_environments_key(spec)

local function exceeded_environment_limit()
  local max_environments = read_limits(spec.profile).environments
  while max_environments and redis.call('ZCARD', counted_key) >= max_environments do
    local first_id, expiry = unpack(redis.call('ZRANGE', counted_key, 0, 0, 'WITHSCORES'))
    if redis.call('EXISTS', key('environment', first_id)) == 1 then
      -- There may be room once the first environment has expired and a sweep has ended it.
      local retry_ms = math.max(expiry - now, 0) + TIMINGS_MS.sweep_interval + 1000
      return describe_limit('limits.environments', max_environments, retry_ms)
    end
    redis.call('ZREM', counted_key, first_id)
  end
end

-- While a worker runs, the same settings can come to reach another daemon or host.
local files = locate_files(spec.session, read_fleet_view(spec.profile))
if files.destination == destination and files.place ~= spec.place then
  request_owner_recheck(spec.session)
  return {'elsewhere'}
end
local exceeded = exceeded_environment_limit()
if exceeded then
  return {'overloaded', cjson.encode(exceeded)}
end
local ttl = environment_ttl(spec)
write_with_ttl('HSET', key('environment', spec.id), math.ceil(ttl),
  'format', FORMAT, 'facts', spec_json, 'holder', lease, 'created', now)
write_with_ttl('ZADD', counted_key, INDEX_TTL, now + math.floor(spec.lifetime_seconds * 1000), spec.id)
schedule_environment_check(spec, spec.lifetime_seconds / 2)
if spec.persistent then
  retain_workspace(spec.session, ttl + spec.retention_seconds)
end
-- From here on no earlier environment can move the head, so the one that the checkout reads is the last.
if redis.call('EXISTS', key('workspace', spec.session)) == 1 then
  redis.call('HSET', key('workspace', spec.session), 'writer', spec.id)
end
return {'reserved', next_token()}
