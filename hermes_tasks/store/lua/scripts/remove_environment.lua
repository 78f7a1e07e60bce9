-- Remove the record of an environment that has been destroyed, or that could not be created.
---@uses environments
---@param lease string
---@param environment_id string
---@return Nothing.

local environment = read_environment(environment_id, lease)
if environment then
  remove_environment(environment)
end
