-- uses: session_tree finish
-- The only way from queued to running, and so the reason that a call starts at most once.
-- `attempt` lets a worker that missed the reply ask again.
-- `notice_operations` lists the operations whose results can show a notice, with spaces between them.
local id, lease, attempt, notice_operations = unpack(ARGV, 2)
local record = key('call', id)

local call = read_fields(record,
  'state', 'status', 'epoch', 'attempt', 'session', 'member', 'profile', 'tool', 'operation', 'queue', 'deadline',
  'created', 'cancel', 'name', 'proposal', 'other_copies')
local asked_before = call.state == 'running' and call.attempt == attempt
if call.state ~= 'queued' and not asked_before then
  return {call.status or 'gone'}
end
if not asked_before and end_if_stale(id, call) then
  return {read_field(record, 'status')}
end
if not call.queue then
  return {'waiting'}
end
local session = read_fields(key('session', call.session),
  'token', 'secret', 'name', 'cwd', 'image', 'owner', 'recheck', 'environment', 'gateway_digest')
local member = call.member or call.session
local chain = lineage(member)

if not chain then
  end_call(id, 'cancelled', 'session_closed')
  return {'cancelled'}
end

-- Makes this worker the session's owner, if it reaches the session's files.
local function take_session()
  local is_free = not has_owner(session, call.profile) and not awaits_handover(call.session, session)
  if not (is_free or session.owner == lease) then
    return false
  end
  local copy = locate(call.session, read_fleet_view(call.profile))
  if copy.wait or not is_at(copy.place, call.profile, lease) then
    return false
  end
  redis.call('HSET', key('session', call.session), 'owner', lease)
  redis.call('HDEL', key('session', call.session), 'recheck', 'stranded')
  if copy.other_workers and string.find(' ' .. notice_operations .. ' ', ' ' .. call.operation .. ' ', 1, true) then
    call.other_copies = cjson.encode(copy.other_workers)
    redis.call('HSET', record, 'other_copies', call.other_copies)
    redis.call('HDEL', key('workspace', call.session), 'diverged')
  elseif copy.other_workers then -- the notice is left for a later call
    recheck_place(call.session)
  end
  return true
end

if not asked_before then
  local is_served = redis.call('HEXISTS', key('serving', call.profile), lease) == 1
  if not (is_served and (session.owner == lease and not session.recheck or take_session())) then
    dispatch(id, queued_call(id))
    return {'passed_on'}
  end
  -- In a later epoch, that it has been applied may be among what was lost.
  local proposal = call.proposal and key('proposal', call.proposal)
  if proposal and (read_field(proposal, 'epoch') ~= epoch() or redis.call('HSETNX', proposal, 'applied', id) == 0) then
    end_call(id, 'lost', 'broker_reset')
    return {'lost'}
  end
  local worker = read_field(key('lease', lease), 'name')
  redis.call('HSET', record, 'state', 'running', 'lease', lease, 'attempt', attempt, 'worker', worker, 'started', now)
  redis.call('EXPIRE', record, UNFINISHED_TTL)
  redis.call('ZREM', key('queued'), id)
  write_with_ttl('SADD', key('lease', lease, 'calls'), UNFINISHED_TTL, id)
  emit(key('call', id, 'events'), UNFINISHED_TTL, 'started', cjson.encode({worker = worker}))
end

-- The worker fetches large arguments when it has the memory for them. The size is as in `common/payload.py`.
local size = redis.call('HSTRLEN', record, 'arguments')
local is_large = size > 64 * 1024

return {'claimed', is_large and '' or read_field(record, 'arguments'), cjson.encode({
  large_arguments_size = is_large and size or nil,
  id = id, profile = call.profile, tool = call.tool, operation = call.operation, cancel = call.cancel or nil,
  caller = call.name, proposal = call.proposal or nil,
  binding = call.proposal and read_field(key('proposal', call.proposal), 'binding') or nil,
  other_copies = call.other_copies and cjson.decode(call.other_copies) or nil,
  waited_seconds = math.max(0, now - call.created) / 1000,
  seconds_left = call.deadline and (call.deadline - now) / 1000 or nil,
  session = {
    key = string.match(call.session, '^%x+'), -- a closed session's has its token added
    token = session.token, secret = session.secret, name = session.name,
    cwd = session.cwd or nil, image = session.image or nil, environment = session.environment or nil,
    session_ref = member .. '.' .. chain[1].token, selections = all_selections(chain),
    last_environment = read_field(key('session', member), 'seen') or nil, gateway_tools = session.gateway_digest or nil,
  },
})}
