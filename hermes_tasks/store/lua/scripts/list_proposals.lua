-- List the pending proposals.
---@uses epoch
---@return {the current epoch, the proposals' ids}. Only a proposal of that epoch can be applied.

return {current_epoch(), redis.call('ZRANGEBYSCORE', key('proposals'), '(' .. now, '+inf')}
