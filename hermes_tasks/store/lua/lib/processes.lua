-- uses: budget
-- Background processes, as far as they must outlast their environment.

local ENDED_PROCESS_TTL, MOST_ENDED_PROCESSES = 30 * 60, 64
local MAX_SESSION_EVENTS, MAX_SESSION_EVENT_BYTES = 1000, 4 * MIB
local LOST_TEXT = 'It was lost with its environment, and so was its output.'

-- `shell` is a session's key and token. Gives the session's record, unless it has been closed since.
local function session_of(shell)
  local session, token = string.match(shell, '^(%x+)%.(%x+)$')
  return read_field(key('session', session), 'token') == token and key('session', session)
end

local function ledger_name(name)
  return string.sub(name, #namespace + 2)
end

-- The root whose budget a session's record counts against.
local function owner_of(session)
  local record = read_fields(session, 'parent', 'profile')
  return record.parent and owner_of(key('session', record.parent))
    or {session = string.match(session, '[^:]+$'), profile = record.profile or ''}
end

local function remove_droppable(owner, name)
  redis.call('UNLINK', name)
  discharge(owner, ledger_name(name), DROPPABLE)
end

-- The oldest events make way. A session that has no room keeps only its latest few.
local function emit_to_session(session, kind, data)
  local stream, owner = session .. ':events', owner_of(session)
  local most = exceeded_ceiling(owner) and 16 * 1024 or MAX_SESSION_EVENT_BYTES
  emit(stream, UNFINISHED_TTL, kind, data)
  local count, bytes = redis.call('XLEN', stream), size_of(owner, ledger_name(stream)) + 100 + allocated(#data)
  while count > MAX_SESSION_EVENTS or count > 1 and bytes > most do
    bytes = bytes - 100 - allocated(#redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1][2][4])
    count = count - redis.call('XTRIM', stream, 'MAXLEN', count - 1)
  end
  charge(owner, ledger_name(stream), math.max(bytes, 1), UNFINISHED_TTL)
end

-- All but the newest `kept`.
local function forget_processes(owner, session, kept)
  for _, id in ipairs(redis.call('ZRANGE', session .. ':processes', 0, -kept - 1)) do
    local name = session .. ':process:' .. id
    redis.call('UNLINK', name)
    discharge(owner, ledger_name(name))
    remove_droppable(owner, name .. ':log')
    redis.call('ZREM', session .. ':processes', id)
  end
end

-- Keeps it and its log, and sends the event, if there is one, once. The log is apart so that it can be dropped.
local function end_process(shell, id, process, event, log)
  local session = session_of(shell)
  if not session then
    return
  end
  if write_with_ttl('ZADD', session .. ':processes', ENDED_PROCESS_TTL, 'NX', now, id) == 1 and event then
    emit_to_session(session, 'process_exited', event)
  end
  local owner, name = owner_of(session), session .. ':process:' .. id
  local ttl = math.floor((redis.call('ZSCORE', session .. ':processes', id) - now) / 1000) + ENDED_PROCESS_TTL
  if not IS_FULL and ttl > 0 and not exceeded_ceiling(owner) then
    redis.call('SET', name, process, 'EX', ttl)
    charge(owner, ledger_name(name), 400 + allocated(#process), ttl)
    if log then
      redis.call('SET', name .. ':log', log, 'EX', ttl)
      charge(owner, ledger_name(name .. ':log'), 300 + allocated(#log), ttl, DROPPABLE)
    end
  end
  forget_processes(owner, session, MOST_ENDED_PROCESSES)
end

-- For one whose guest never told of its end.
local function lose_process(started)
  local process = started.process
  process.exit_code, process.output, process.ending = -1, LOST_TEXT, 'lost'
  process.uptime = math.max(0, now / 1000 - process.started_at)
  end_process(started.shell, process.id, cjson.encode(process), started.notify and cjson.encode(
    {call_id = started.call_id, process_id = process.id, exit_code = process.exit_code, text = LOST_TEXT}))
end

local function lose_processes(environment)
  for _, started in ipairs(redis.call('HVALS', key('processes', environment))) do
    skip_newer_format(lose_process, cjson.decode(started))
  end
  redis.call('DEL', key('processes', environment))
end
