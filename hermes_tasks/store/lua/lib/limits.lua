-- Reads a profile's limits, as its workers last published them.

local cached_limits = {}

-- Until a worker has published the profile it has no slots, so its calls wait.
local function read_limits(profile)
  if not cached_limits[profile] then
    local published = redis.call('HGET', key('limits'), profile)
    cached_limits[profile] = cjson.decode(published or '{"concurrent_calls": 0, "session": {}}')
  end
  return cached_limits[profile]
end

-- Describe an exceeded limit for store/limits.py. `path` is its key in the profile's configuration.
local function describe_limit(path, value, retry_ms)
  return {limit = path, most = value, retry_after = math.ceil(math.max(retry_ms, 1000) / 1000)}
end
