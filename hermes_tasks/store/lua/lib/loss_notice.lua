-- Sees to it that a session hears of lost files, even if the call that has the notice is itself lost.
--
-- The workspace's `untold` (lib/heads.lua) stays until a result with the notice is stored. Until then, the
-- record of the call that has it holds `seen_before`: the session's `seen` before the call, or ''.

-- Note that a call has the notices about its session's new environment. Call it before `seen` changes.
local function begin_loss_notice(call_id, root, session_key)
  local seen = read_field(key('session', session_key), 'seen')
  -- A child that has run nothing yet gets no such notice.
  if (seen or session_key == root) and read_field(key('workspace', root), 'untold') then
    redis.call('HSETNX', key('call', call_id), 'seen_before', seen or '')
  end
end

-- Count the session as told, or else have its next call repeat the notice.
local function end_loss_notice(call, is_delivered)
  local record_key = key('session', call.member or call.session)
  if is_delivered then
    if (call.member or call.session) == call.session then -- a child's parent has yet to hear of it
      redis.call('HDEL', key('workspace', call.session), 'untold')
    end
  elseif call.seen_before == '' then
    redis.call('HDEL', record_key, 'seen')
  elseif read_field(record_key, 'seen') then
    redis.call('HSET', record_key, 'seen', call.seen_before)
  end
end
