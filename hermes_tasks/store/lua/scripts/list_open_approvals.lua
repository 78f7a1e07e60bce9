-- List the approval requests that can still be answered.
---@param channel string?  A client's channel, to notify at the next request.
---@return The requests' ids.

if channel then
  write_with_ttl('SADD', key('approvals', 'watchers'), BRIEF_TTL, channel)
end
return redis.call('ZRANGEBYSCORE', key('approvals'), '(' .. now, '+inf')
