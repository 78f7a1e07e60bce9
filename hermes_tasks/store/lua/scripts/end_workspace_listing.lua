-- End the listing of a place's workspaces. The calls that waited for it go on, even if it failed.
---@uses reaper
---@param place string
---@param is_complete boolean
---@return Nothing.

if is_complete then
  write_with_ttl('HSET', key('place', place), SESSION_TTL, 'format', FORMAT, 'listed', current_epoch())
end
-- Forget the workspaces that no worker has removed within a year of their retention's end.
redis.call('ZREMRANGEBYSCORE', key('workspaces'), '-inf', now - YEAR * 1000)
if redis.call('DEL', key('awaited', 'listing', place)) == 1 then
  sweep('+inf')
end
admit_pending()
