-- Check whether a workspace may be removed because it is past its retention.
---@uses workspaces
---@param root string
---@return 1 if so, or else nil.

return is_overdue(root)
