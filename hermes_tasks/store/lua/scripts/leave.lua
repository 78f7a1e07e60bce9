-- Remove a worker that has stopped in good order.
---@uses reaper
---@param lease string
---@return Nothing.

await_successor(lease)
remove_worker(lease)
admit_pending()
