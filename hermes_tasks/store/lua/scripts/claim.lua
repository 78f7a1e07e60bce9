-- Claim a queued call for a worker. This is the only way from queued to running, and so the reason that a
-- call starts at most once. A claim of an orphaned call is a takeover: see lib/recovery.lua. A call that was
-- handed back before its tool started is claimed a second time: see lib/awaiting.lua.
---@uses session_tree, recovery
---@param call_id string
---@param lease string
---@param attempt string  Identifies this claim, so that a worker that missed the reply can repeat it.
---@param notice_operations string  The operations whose results can show a notice, separated by spaces.
---@return {'claimed', the arguments, a `ClaimedCall` as JSON}, or {why not}: the call's final status, 'gone'
--     if it is unknown or running, 'waiting' if it has no slot yet, or 'passed_on' if it was routed again.

local MAX_INLINE_ARGUMENT_BYTES = 64 * 1024 -- the same as for a payload in common/payload.py
local call_key = key('call', call_id)

local function shows_notices(call)
  return string.find(' ' .. notice_operations .. ' ', ' ' .. call.operation .. ' ', 1, true) ~= nil
end

-- Have the call's result tell the session that other workers hold older copies of its files.
local function attach_copies_notice(call, other_workers)
  if shows_notices(call) then
    call.other_copies = cjson.encode(other_workers)
    redis.call('HSET', call_key, 'other_copies', call.other_copies)
    redis.call('HDEL', key('workspace', call.session), 'diverged')
  else -- leave the notice to a later call
    request_owner_recheck(call.session)
  end
end

-- Move the notice of a restore from the calling session's record to the call's, if the call can show it.
local function take_restore_notice(call, member, notice)
  if notice and shows_notices(call) and not call.lost_at then
    call.restored = notice
    redis.call('HSET', call_key, 'restored', notice)
    redis.call('HDEL', key('session', member), 'restored')
    if member == call.session then
      redis.call('HDEL', key('workspace', member), 'restored')
    end
  end
end

-- Give the call to this worker, and return the worker's name. `...` are more fields for the record.
local function assign_call(...)
  local worker = read_field(key('lease', lease), 'name')
  -- Each worker numbers its reports from 1.
  redis.call('HSET', call_key, 'lease', lease, 'attempt', attempt, 'worker', worker, 'reported', 0, ...)
  redis.call('ZREM', key('queued'), call_id)
  write_with_ttl('SADD', key('lease', lease, 'calls'), UNFINISHED_TTL, call_id)
  return worker
end

local function mark_running(call, root)
  -- Any worker but the holder must attach first, and records the environment then. If the record named it
  -- earlier, the call would be lost along with an environment that it had never used.
  local is_holder = root.environment
    and (redis.pcall('HGET', key('environment', root.environment), 'holder') or lease) == lease
  local environment_field = is_holder and {'environment', root.environment} or {}
  local worker = assign_call('state', 'running', 'started', call.started or now, unpack(environment_field))
  redis.call('EXPIRE', call_key, UNFINISHED_TTL)
  if is_holder then
    mark_unsaved(call.session)
  end
  if not call.resumed then
    emit_event(key('call', call_id, 'events'), UNFINISHED_TTL, 'started', cjson.encode({worker = worker}))
  elseif call.time_left then
    call.deadline = now + call.time_left
    redis.call('HSET', call_key, 'deadline', call.deadline)
  end
end

-- Return what a worker needs to go on with a call that was handed back, as a `Resumption` of store/calls.py.
local function describe_resumption(call)
  local notices = cjson.decode(read_field(call_key, 'handed_back')).notices
  return {elapsed_seconds = (now - call.started) / 1000, notices = notices[1] and notices}
end

-- Return what a worker needs to take the call over, as a `Takeover` of store/calls.py.
local function describe_takeover()
  local call = read_fields(call_key, 'first_attempt', 'notices', 'unstarted', 'reattach_ms')
  local unstarted = cjson.decode(call.unstarted)
  return {
    first_attempt = call.first_attempt,
    reattach_seconds = call.reattach_ms / 1000,
    notices = call.notices and call.notices ~= '[]' and cjson.decode(call.notices) or nil,
    unstarted_ids = unstarted.ids,
    unstarted_after = unstarted.after,
  }
end

-- `or nil` leaves a missing field out of the JSON, where it would otherwise be false.
local function build_reply(call, root, lineage)
  local caller = lineage[1]
  local told = read_fields(key('session', caller.key), 'seen', 'restored')
  take_restore_notice(call, caller.key, told.restored)
  -- Large arguments stay in Redis, and the worker fetches them when it has the memory for them.
  local size = redis.call('HSTRLEN', call_key, 'arguments')
  local is_large = size > MAX_INLINE_ARGUMENT_BYTES
  return {'claimed', is_large and '' or read_field(call_key, 'arguments'), cjson.encode({
    id = call_id,
    profile = call.profile,
    tool = call.tool,
    operation = call.operation,
    large_arguments_size = is_large and size or nil,
    cancel = call.cancel or nil,
    caller = call.name,
    proposal = call.proposal or nil,
    binding = call.proposal and read_field(key('proposal', call.proposal), 'binding') or nil,
    shows_notices = shows_notices(call),
    other_copies = call.other_copies and cjson.decode(call.other_copies) or nil,
    restore_notice = call.restored or nil,
    waited_seconds = math.max(0, now - call.created) / 1000,
    seconds_left = call.deadline and (call.deadline - now) / 1000 or nil,
    environment = read_field(call_key, 'environment') or nil,
    takeover = call.lost_at and describe_takeover() or nil,
    resumption = call.resumed and describe_resumption(call) or nil,
    session = {
      key = string.match(call.session, '^%x+'), -- without the `.<token>` suffix that closing adds
      token = root.token,
      secret = root.secret,
      name = root.name,
      cwd = root.cwd or nil,
      image = root.image or nil,
      env = root.env or nil,
      environment = root.environment or nil,
      gateway_tools = root.gateway_digest or nil,
      session_ref = caller.key .. '.' .. caller.token,
      selections = join_selections(lineage),
      last_environment = told.seen or nil,
    },
  })}
end

-- Take an orphaned call over. Return nil, or else why not.
local function take_over(call)
  local orphan = read_running_call(call_id)
  if end_if_unrecoverable(call_id, orphan) then
    return read_field(call_key, 'status')
  end
  local root = read_session_with_owner(call.session)
  if orphan.closed_by or not take_ownership(lease, call.session, root, call.profile) then
    orphan.queue = false -- its message has been taken from that queue
    advance_orphan(call_id, orphan)
    return 'passed_on'
  end
  redis.call('HSETNX', call_key, 'first_attempt', call.attempt)
  assign_call()
  call.attempt = attempt
end

local function claim()
  local call = read_fields(call_key, 'state', 'status', 'epoch', 'attempt', 'session', 'member', 'profile',
    'tool', 'operation', 'queue', 'deadline', 'created', 'cancel', 'name', 'proposal', 'other_copies',
    'lease', 'lost_at', 'started', 'resumed', 'time_left', 'restored')
  local refusal = call.lease == '' and take_over(call)
  if refusal then
    return {refusal}
  end
  local is_repeat = call.state == 'running' and call.attempt == attempt
  if call.state ~= 'queued' and not is_repeat then
    return {call.status or 'gone'}
  end
  if not is_repeat and end_if_stale(call_id, call) then
    return {read_field(call_key, 'status')}
  end
  if not (call.queue or is_repeat) then
    return {'waiting'}
  end
  local root = read_session_with_owner(call.session,
    'token', 'secret', 'name', 'cwd', 'image', 'env', 'environment', 'gateway_digest')
  local lineage = read_lineage(call.member or call.session)
  if not lineage then
    end_call(call_id, 'cancelled', 'session_closed')
    return {'cancelled'}
  end
  if not is_repeat then
    local is_owner, files = take_ownership(lease, call.session, root, call.profile)
    if not is_owner then
      dispatch(call_id, read_queued_call(call_id))
      return {'passed_on'}
    end
    if files and files.other_workers then
      attach_copies_notice(call, files.other_workers)
    end
    if call.proposal and not call.resumed and not apply_proposal(call.proposal, call_id) then
      end_call(call_id, 'lost', 'broker_reset')
      return {'lost'}
    end
    mark_running(call, root)
  end
  return build_reply(call, root, lineage)
end

local reply = claim()
admit_pending()
return reply
