-- Push an empty task, to end a worker's blocking read of its own queue. Its next read can then include the
-- shared queues.
---@uses routing
---@param queue string
---@return Nothing.

push_task(queue, 'wake', next_token(), '{}')
