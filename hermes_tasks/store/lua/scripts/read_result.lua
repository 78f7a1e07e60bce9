-- Read a call's result. This also reaps dead workers and checks the call, so that a client does not wait for
-- ever when no worker is left to do that.
---@uses reaper, results
---@param call_id string
---@param channel string  The client's channel, to notify when the call finishes.
---@return The same as read_call_events.lua. The only stream entry is the result of a call that has no
--     archive.

local function read()
  local call_key = key('call', call_id)
  if redis.call('EXISTS', call_key) == 0 then
    return {'gone'}
  end
  check_call(call_id, reap_dead_workers())
  local call = read_call_state(call_id)
  if call.state == 'done' then
    local archive, entries = read_archive(call_id, call), {}
    if not archive then
      entries = redis.call('XREVRANGE', call_key .. ':events', '+', '-', 'COUNT', 1)
    end
    return {'done', entries, false, archive, call.has_gap}
  end
  write_with_ttl('SADD', call_key .. ':waiters', BRIEF_TTL, channel)
  return {'unfinished', {}, time_left_in_queue(call)}
end

local reply = read()
admit_pending()
return reply
