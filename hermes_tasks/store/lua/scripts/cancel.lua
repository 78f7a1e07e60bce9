-- uses: finish
-- Says whether the call was unfinished, and only then broadcasts Celery's revoke, if it is given one.
local id, reason, channel, revoke = unpack(ARGV, 2)

local state = cancel(id, reason)
if state ~= 'queued' and state ~= 'running' then
  return 0
end
if channel then
  redis.call('PUBLISH', channel, revoke)
end
return 1
