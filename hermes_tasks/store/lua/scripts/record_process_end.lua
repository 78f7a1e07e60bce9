-- Store a background process that has ended. This is safe to repeat.
---@uses processes
---@param environment_id string
---@param session_ref string
---@param process_id string
---@param process_json string  Its final state, without its output.
---@param event string?  The `process_exited` event as JSON, if the session asked for one.
---@param log string  Its packed output.
---@return Nothing.

redis.call('HDEL', key('processes', environment_id), process_id)
store_ended_process(session_ref, process_id, process_json, event, log)
