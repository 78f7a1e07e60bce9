-- Take a lock. Unlike a plain SET, this works while Redis is full, when environments must still be created
-- and ended.
---@param lock_key string
---@param token string  Identifies the holder.
---@param ttl_ms number
---@return 1 if the lock was free, or else 0.

return redis.call('SET', lock_key, token, 'NX', 'PX', ttl_ms) and 1 or 0
