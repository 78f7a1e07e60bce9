-- Record that a place no longer holds a workspace. The workspace's record goes with its last copy.
---@uses placement
---@param place string
---@param root string
---@return Nothing.

local workspace = read_workspace(root)
redis.call('HDEL', key('place', place, 'work'), root)
redis.call('ZREM', key('unlocated'), root)
workspace.copies[place] = nil
if next(workspace.copies) then
  write_workspace(root, workspace.copies)
else
  redis.call('DEL', key('workspace', root))
  redis.call('ZREM', key('workspaces'), root)
end
if read_field(key('session', root), 'place') == place then
  redis.call('HDEL', key('session', root), 'place', 'destination')
end
