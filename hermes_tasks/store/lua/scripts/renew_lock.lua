-- Renew or release a lock, if the caller still holds it.
---@param lock_key string
---@param token string  The token with which it was taken.
---@param ttl_ms number  0 releases the lock.
---@return Nothing.

if redis.call('GET', lock_key) == token then
  redis.call('PEXPIRE', lock_key, ttl_ms)
end
