-- Keeps a top-level call in Redis while it waits for a person, with no worker and no thread.
--
-- The worker hands such a call back before its tool has started, so it may be claimed a second time. Its
-- `state` is `awaiting` while its request is open, and then `queued` again. These fields of its record are
-- for that:
--
--   handed_back  A `HandBack` of store/approvals.py, as JSON.
--   time_left    How much of its timeout was left, in milliseconds. The next claim makes that a deadline.
--   resumed      When it was queued again.
---@uses admission

-- Free a running call's worker and slots. `call` has its `lease`, `session` and `profile`.
local function hand_back_call(id, call, hand_back_json)
  -- Past this many in its session or its profile a call keeps its slots, which bounds the number that wait.
  local MAX_AWAITING_CALLS = {1000, 10000}
  local call_key, levels, frees_slots = key('call', id), call_levels(call), true
  local seconds_left = tonumber(cjson.decode(hand_back_json).seconds_left)
  redis.call('SREM', key('lease', call.lease, 'calls'), id)
  redis.call('HDEL', call_key, 'lease', 'attempt', 'queue', 'sent', 'parked', 'deadline', 'other_copies',
    'environment', 'notices', 'first_attempt', 'lost_at', 'unstarted')
  redis.call('HSET', call_key, 'state', 'awaiting', 'has_asked', 1, 'handed_back', hand_back_json)
  if seconds_left then
    redis.call('HSET', call_key, 'time_left', math.ceil(seconds_left * 1000))
  end
  for index, level in ipairs(levels) do
    local awaiting = level.prefix .. ':awaiting'
    write_with_ttl('SADD', awaiting, UNFINISHED_TTL, id)
    frees_slots = frees_slots and redis.call('SCARD', awaiting) <= MAX_AWAITING_CALLS[index]
  end
  if frees_slots then
    vacate_slots(id, call)
  end
end

-- Stop counting a call as awaiting, and return whether it was.
local function stop_awaiting(id, call)
  redis.call('SREM', key('session', call.session, 'awaiting'), id)
  return redis.call('SREM', key('profile', call.profile, 'awaiting'), id) == 1
end

-- Queue an awaiting call again. It takes its slots back even if that exceeds the limits, unless it
-- `takes_turn`. It then waits for them, ahead of the calls that arrived after it.
local function requeue_call(id, takes_turn)
  redis.call('HSET', key('call', id), 'state', 'queued', 'resumed', now)
  local call = read_queued_call(id)
  local has_slots = redis.call('SISMEMBER', key('session', call.session, 'admitted'), id) == 1
  if has_slots or not (takes_turn and must_wait(call)) then
    admit_call(id, call)
    return
  end
  for _, level in ipairs(call_levels(call)) do
    write_with_ttl('ZADD', level.prefix .. ':waiting', UNFINISHED_TTL, call.created .. '000', id)
  end
  schedule_check(id, call)
  request_slot(call)
end
