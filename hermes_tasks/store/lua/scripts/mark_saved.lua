-- Record that the head has all that a session did, unless a call has started since the save began.
---@uses heads
---@param root string
---@param writer string  See `may_move_head`.
---@param began number  When the save began, in seconds.
---@param is_complete boolean  False if the save left the workspace out, or if jobs may still change it.
---@param is_last boolean  True if no call can run in the writer any more.
---@return 1 if the session now counts as saved, or else 0.

local head, record_key = read_head(root), key('workspace', root)

-- A call that was claimed before the save began may not have reached the environment yet. After the
-- writer's end, only a call in an earlier environment can still change the files.
local function has_running_call()
  for _, id in ipairs(redis.call('SMEMBERS', key('session', root, 'calls'))) do
    local call = read_fields(key('call', id), 'state', 'environment')
    if call.state == 'running' and not (is_last and (call.environment or writer) == writer) then
      return true
    end
  end
  return false
end

if (head.writer or '') ~= writer then
  return 0
end
if is_last and head.writer then
  redis.call('HSET', record_key, 'ended', now)
end
local has_started_call = head.used and not is_last and head.used / 1000 >= began
if not is_complete or has_started_call or (head.used and has_running_call()) then
  return 0
end
if not read_field(record_key, 'left_unsaved') then
  redis.call('HDEL', record_key, 'used')
end
return 1
