-- Have a session's calls go on without waiting for its copy at a place to be saved.
---@param place string
---@param root string
---@return Nothing.

redis.call('SET', key('place', place, 'tried', root), 1, 'EX', BRIEF_TTL)
