-- Check that a session is the one that a fork has created, and that nobody has used it.
---@uses summaries
---@param root string
---@param token string  The one that create_fork.lua was given.
---@param should_remove boolean  If it is unused, also remove what create_fork.lua wrote.
---@return 1 if it is unused, or else 0.

local record_key = key('session', root)
local is_unused = read_field(record_key, 'token') == token and not read_field(record_key, 'environment')
  and not read_field(key('summary', root), 'calls')
  and redis.call('EXISTS', key('session', root, 'calls'), key('session', root, 'children')) == 0
if is_unused and should_remove then
  redis.call('DEL', record_key)
  remove_summary(root)
end
return is_unused and 1 or 0
