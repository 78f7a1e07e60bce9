-- Read a page of the events of a session's background processes.
---@uses reaper
---@param session_key string
---@param token string
---@param channel string  The client's channel, to notify at the next event if there is none yet.
---@param after string  A cursor.
---@return {'unfinished', stream entries}, or {'done', {}} once the session has been closed.

local PAGE_SIZE = 100

local function read()
  if read_field(key('session', session_key), 'token') ~= token then
    return {'done', {}}
  end
  reap_dead_workers() -- a client's waiters share the polling, so this poll may stand in for that of a call
  local stream = key('session', session_key, 'events')
  local entries = redis.call('XRANGE', stream, '(' .. after, '+', 'COUNT', PAGE_SIZE)
  if #entries == 0 then
    write_with_ttl('SADD', stream .. ':watchers', BRIEF_TTL, channel)
  end
  return {'unfinished', entries}
end

local reply = read()
admit_pending()
return reply
