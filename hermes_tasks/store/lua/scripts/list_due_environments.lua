-- List the environments that are due for a check, and that a worker holds or could take over. Remove the
-- records of those that no worker has reached for too long.
---@uses environments
---@param lease string
---@param places string[]  The places that the worker reaches.
---@return Each `EnvironmentRecord` as JSON.

local is_reached, found = {}, {}
for _, place in ipairs(places) do
  is_reached[place] = true
end

local function check_environment(id, due_at)
  local environment = read_environment(id, lease)
  if not environment then
    redis.call('ZREM', key('environments'), id)
  elseif environment.holder == lease or (environment.is_ours and is_reached[environment.place]) then
    table.insert(found, cjson.encode(environment))
  elseif not (environment.is_held or environment.has_orphaned_calls)
    and now - due_at > environment.lifetime_seconds * 1000 + TIMINGS_MS.abandoned_after then
    retire_environment(environment, 'expired') -- by now its guest has exited by itself
    remove_environment(environment)
  end
end

local due = redis.call('ZRANGEBYSCORE', key('environments'), '-inf', now, 'WITHSCORES')
for index = 1, #due, 2 do
  skip_newer_format(check_environment, due[index], due[index + 1])
end
return found
