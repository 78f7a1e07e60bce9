-- Record whether a workspace held any files when its environment ended, so that their loss can be noticed.
---@param place string
---@param root string
---@param has_files boolean
---@return Nothing.

if read_field(key('workspace', root), 'copies') then
  redis.call('HSET', key('workspace', root), 'has_files', has_files and place or '')
end
