-- Record the total CPU time that a guest has reported outside any call. This is safe to repeat.
---@uses cpu_time
---@param environment_id string
---@param total_ms number
---@return Nothing.

record_environment_cpu(environment_id, total_ms)
