-- Let a worker write a session's next head, if it may move the head.
---@uses heads
---@param lease string
---@param root string
---@param writer string  See `may_move_head`.
---@param is_new boolean  True for a fork, which must have no workspace yet. Any other session must have one.
---@return The head's generation, or nil.

local has_record = redis.call('EXISTS', key('workspace', root)) == 1
if is_new then
  return not (has_record or redis.call('ZSCORE', key('unlocated'), root)) and next_token()
end
local head = read_head(root)
return has_record and may_move_head(lease, head, writer) and issue_generation(root, head)
