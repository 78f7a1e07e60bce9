-- Record which snapshot store has a session's snapshots. That keeps its workspace's record until the
-- retention ends, even if it has no files.
---@uses placement
---@param root string
---@param store_id string
---@param retention_seconds number  For a workspace that has no retention yet.
---@param time number?  A snapshot's time, in seconds. Nothing is recorded if the session was deleted after it.
---@return Nothing.

if time and time * 1000 <= tonumber(redis.call('GET', key('deleted', root)) or 0) then
  return
end
if not read_retention_end(root) then
  retain_workspace(root, retention_seconds)
end
write_workspace(root, read_workspace(root).copies, 'snapshots', store_id)
