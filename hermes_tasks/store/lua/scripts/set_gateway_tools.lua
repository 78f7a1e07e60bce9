-- Set or remove the gateway tools of an open session.
---@param session_key string
---@param channel string  The client that gets a gateway call if the client that submitted the call is gone.
---@param digest string?  The digest of `listings`. Without it, the tools are removed.
---@param listings string  The tools, as JSON.
---@return Nothing.

local record_key = key('session', session_key)
if not read_field(record_key, 'token') then
  return
end
if digest then
  redis.call('HSET', record_key, 'gateway', channel, 'gateway_digest', digest, 'gateway_tools', listings)
else
  redis.call('HDEL', record_key, 'gateway', 'gateway_digest', 'gateway_tools')
end
