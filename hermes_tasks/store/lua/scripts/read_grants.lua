-- List all grants, after removing those of closed sessions.
---@uses grants
---@return Each grant as JSON.

for _, id in ipairs(redis.call('HKEYS', key('grants'))) do
  remove_grant_if_ended(id)
end
return redis.call('HVALS', key('grants'))
