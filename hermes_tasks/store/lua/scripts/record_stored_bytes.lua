-- Record the bytes that a root has in the snapshot store. Nothing happens if it has no summary.
---@uses summaries
---@param root string
---@param byte_count number
---@param replaces boolean  Whether this is the total. Otherwise it is added.
---@return Nothing.

record_stored_bytes(root, byte_count, replaces)
