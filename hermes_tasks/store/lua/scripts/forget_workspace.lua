-- Record that a place no longer holds a workspace. The workspace's record goes with its last copy, unless the
-- snapshot store has something of it.
---@uses placement
---@param place string
---@param root string
---@return Nothing.

local workspace = read_workspace(root)
redis.call('HDEL', key('place', place, 'work'), root)
redis.call('ZREM', key('unlocated'), root)
workspace.copies[place] = nil
write_workspace(root, workspace.copies)
if read_head(root).live == place then
  redis.call('HSET', key('workspace', root), 'live', '')
end
remove_workspace_if_unused(root, workspace)
if read_field(key('session', root), 'place') == place then
  redis.call('HDEL', key('session', root), 'place', 'destination')
end
