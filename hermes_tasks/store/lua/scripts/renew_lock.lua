-- Renews a lock, or with no time releases it, if it is still its holder's.
local name, token, milliseconds = unpack(ARGV, 2)

if redis.call('GET', name) == token then
  redis.call('PEXPIRE', name, milliseconds)
end
