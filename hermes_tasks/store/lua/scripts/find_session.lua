-- Check whether a session is open, without creating or changing it.
---@uses epoch, migration
---@param session_key string
---@return {the session's token or nil, epoch, Redis's time}, or 'older' while a worker of an earlier format is
--     alive.

if has_older_worker() then
  return 'older'
end
return {read_field(key('session', session_key), 'token'), current_epoch(), now}
