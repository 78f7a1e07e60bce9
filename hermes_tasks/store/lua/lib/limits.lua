-- A profile's limits as its workers last published them. Until one has, its calls wait.

local limits_by_profile = {}

local function limits_of(profile)
  limits_by_profile[profile] = limits_by_profile[profile]
    or cjson.decode(redis.call('HGET', key('limits'), profile) or '{"concurrent_calls": 0, "session": {}}')
  return limits_by_profile[profile]
end

local function overload(limit, most, retry_ms)
  return {limit = limit, most = most, retry_after = math.ceil(math.max(retry_ms, 1000) / 1000)}
end
