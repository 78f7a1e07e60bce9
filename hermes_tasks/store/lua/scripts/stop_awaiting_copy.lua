-- Have a session's calls go on without waiting for its copy at a place to be saved.
---@uses heads
---@param place string
---@param root string
---@return Nothing.

redis.call('SET', key('place', place, 'tried', root), read_head(root).writer or '', 'EX', BRIEF_TTL)
