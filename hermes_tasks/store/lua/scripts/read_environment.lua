-- Read an environment's record.
---@uses environments
---@param lease string
---@param environment_id string
---@return An `EnvironmentRecord` as JSON, or nil.

return read_environment_json(environment_id, lease)
