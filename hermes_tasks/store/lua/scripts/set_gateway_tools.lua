-- Makes these a session's gateway tools, and this client the one to ask when a call's own has none.
local record, channel, digest, listings = key('session', ARGV[2]), unpack(ARGV, 3)

if not read_field(record, 'token') then
  return
elseif digest == '' then
  redis.call('HDEL', record, 'gateway', 'gateway_digest', 'gateway_tools')
else
  redis.call('HSET', record, 'gateway', channel, 'gateway_digest', digest, 'gateway_tools', listings)
end
