-- Record which snapshot store has a session's snapshots. That keeps its workspace's record until the
-- retention ends, even if it has no files.
---@uses placement
---@param root string
---@param store_id string
---@param retention_seconds number  For a workspace that has no retention yet.
---@return Nothing.

if not read_retention_end(root) then
  retain_workspace(root, retention_seconds)
end
write_workspace(root, read_workspace(root).copies, 'snapshots', store_id)
