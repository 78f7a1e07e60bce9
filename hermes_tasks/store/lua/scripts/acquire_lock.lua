-- Takes a lock. Unlike a plain SET it works while Redis is full, when environments still have to be made and ended.
local name, token, milliseconds = unpack(ARGV, 2)

return redis.call('SET', name, token, 'NX', 'PX', milliseconds) and 1 or 0
