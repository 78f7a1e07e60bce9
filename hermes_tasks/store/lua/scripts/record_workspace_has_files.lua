-- Record whether a workspace held any files when its environment ended, so that their loss can be noticed.
---@uses heads
---@param place string
---@param root string
---@param has_files boolean
---@return 1 if the session has emptied it since its last save, or else 0.

if read_field(key('workspace', root), 'copies') then
  redis.call('HSET', key('workspace', root), 'has_files', has_files and place or '')
end
local head = read_head(root)
if has_files or not head.used or head.live ~= place or head.portable ~= 'files' then
  return 0
end
redis.call('HSET', key('workspace', root), 'emptied', head.used)
return 1
