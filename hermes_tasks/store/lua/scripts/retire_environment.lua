-- Take an environment away from its session, and have the next sweep check it. If another worker holds it,
-- that worker destroys it once the calls that it is running there have finished.
---@uses environments
---@param lease string
---@param environment_id string
---@param reason string  Why it ends. The session's next environment is told.
---@return The `EnvironmentRecord` as JSON, or nil if the worker may not act on it.

local environment = read_environment(environment_id, lease)
if not (environment and environment.is_ours) then
  return false
end
retire_environment(environment, reason)
schedule_environment_check(environment, 0)
return read_environment_json(environment_id, lease)
