-- Read a page of a call's events. This also reaps dead workers and checks the call, so that a client does not
-- wait for ever when no worker is left to do that.
---@uses reaper, results
---@param call_id string
---@param channel string  The client's channel, to notify at the next event if there is none yet.
---@param after string  A cursor.
---@return {'unfinished', stream entries, milliseconds until a queued call's deadline}, or for the last page
--     {'done', stream entries, nil, the archive, 1 if events were left out}, or {'gone'}.

local PAGE_SIZE = 100

local function read()
  if redis.call('EXISTS', key('call', call_id)) == 0 then
    return {'gone'}
  end
  check_call(call_id, reap_dead_workers())
  local call, stream = read_call_state(call_id), key('call', call_id, 'events')
  local entries = redis.call('XRANGE', stream, '(' .. after, '+', 'COUNT', PAGE_SIZE)
  if call.state == 'done' and #entries < PAGE_SIZE then
    return {'done', entries, false, read_archive(call_id, call), call.has_gap}
  end
  if #entries == 0 then
    write_with_ttl('SADD', stream .. ':watchers', BRIEF_TTL, channel)
  end
  return {'unfinished', entries, time_left_in_queue(call)}
end

local reply = read()
admit_pending()
return reply
