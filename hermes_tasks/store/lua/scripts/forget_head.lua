-- Record that a snapshot store no longer has anything of a session's. The workspace's record goes too,
-- unless a place or another store still has something.
---@uses placement
---@param root string
---@param store_id string
---@return Nothing.

local head, record_key = read_head(root), key('workspace', root)
if head.store == store_id then
  redis.call('HDEL', record_key, 'store', 'head', 'live', 'portable', 'saved', 'untold')
end
if head.snapshots == store_id then
  redis.call('HDEL', record_key, 'snapshots')
end
remove_workspace_if_unused(root, read_workspace(root))
