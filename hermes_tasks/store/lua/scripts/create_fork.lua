-- Open the root session of a fork, with its source's image, variables and labels. This is safe to repeat.
---@uses summaries
---@param call_id string  The call that forks.
---@param lease string
---@param root string  The key of the new session.
---@param name string  As for open_session.lua, and so are the next three.
---@param whole_id string
---@param token string
---@param secret string
---@param selections string  As they are stored: each as JSON, between newlines.
---@return 'created', 'exists' if the id is open or has files, or 'stopped' if the call may not go on.

local call = read_fields(key('call', call_id), 'state', 'lease', 'cancel', 'session', 'profile')
if call.state ~= 'running' or call.lease ~= lease or call.cancel then
  return 'stopped'
end
local record_key = key('session', root)
local stored_token = read_field(record_key, 'token')
if stored_token then
  return stored_token == token and 'created' or 'exists'
end
if redis.call('EXISTS', key('workspace', root)) == 1 or redis.call('ZSCORE', key('unlocated'), root) then
  return 'exists'
end
refuse_if_full()
write_with_ttl('HSET', record_key, SESSION_TTL, 'format', FORMAT, 'profile', call.profile, 'name', name,
  'token', token, 'secret', secret, 'selections', selections)
for field, value in pairs(read_fields(key('session', call.session), 'image', 'env')) do
  if value then
    redis.call('HSET', record_key, field, value)
  end
end
remove_summary(root) -- it inherits nothing from a closed session of the same name
create_summary(root, call.profile, whole_id)
local labels = read_field(key('summary', call.session), 'labels')
if labels then
  set_labels(root, labels, false)
end
return 'created'
