-- Leave a notice for each session of a tree, whose next result then says that its files have been restored.
---@param call_id string  The call that has restored them.
---@param root string
---@param token string  The root's.
---@param notice string
---@param is_finished boolean  If so, a worker that takes the call over does not restore again.
---@return Nothing.

local function leave_notice(member)
  if read_field(key('session', member), 'token') then
    redis.call('HSET', key('session', member), 'restored', notice)
  end
  for _, child in ipairs(redis.call('SMEMBERS', key('session', member, 'children'))) do
    leave_notice(child)
  end
end

if is_finished and read_field(key('call', call_id), 'state') == 'running' then
  redis.call('HSET', key('call', call_id), 'has_restored', 1)
end
if read_field(key('session', root), 'token') == token then
  leave_notice(root)
  if redis.call('EXISTS', key('workspace', root)) == 1 then -- in case the root is closed before it is told
    redis.call('HSET', key('workspace', root), 'restored', notice)
  end
end
