-- What is kept of a session's background processes beyond their environment: their events and their ends.
--
-- `record_key` is the full key of a session's record. A session ref is "<session key>.<token>".
---@uses budget

local ENDED_PROCESS_TTL = 30 * 60

-- Return the key of a session's record, or false if that session has been closed.
local function resolve_session_ref(session_ref)
  local session_key, token = string.match(session_ref, '^(%x+)%.(%x+)$')
  return read_field(key('session', session_key), 'token') == token and key('session', session_key)
end

-- Return a key without its namespace, which is its name in a ledger.
local function ledger_name(full_key)
  return string.sub(full_key, #namespace + 2)
end

-- Return the account that a session's data is charged to, which is its root's.
local function find_account(record_key)
  local session = read_fields(record_key, 'parent', 'profile')
  if session.parent then
    return find_account(key('session', session.parent))
  end
  return {session = string.match(record_key, '[^:]+$'), profile = session.profile or ''}
end

local function remove_droppable(account, full_key)
  redis.call('UNLINK', full_key)
  refund(account, ledger_name(full_key), DROPPABLE)
end

-- Append an event to a session's stream, and trim the oldest events. A session that is past its storage
-- ceiling keeps only its latest few.
local function emit_session_event(record_key, kind, data)
  local MAX_EVENTS, MAX_BYTES, MAX_BYTES_PAST_CEILING, ENTRY_BYTES = 1000, 4 * MIB, 16 * 1024, 100
  local stream, account = record_key .. ':events', find_account(record_key)
  local max_bytes = exceeded_ceiling(account) and MAX_BYTES_PAST_CEILING or MAX_BYTES
  emit_event(stream, DAY, kind, data)
  local count = redis.call('XLEN', stream)
  local bytes = charged_bytes(account, ledger_name(stream)) + ENTRY_BYTES + allocated_bytes(#data)
  while count > MAX_EVENTS or (count > 1 and bytes > max_bytes) do
    local oldest_data = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1][2][4]
    bytes = bytes - ENTRY_BYTES - allocated_bytes(#oldest_data)
    count = count - redis.call('XTRIM', stream, 'MAXLEN', count - 1)
  end
  charge(account, ledger_name(stream), math.max(bytes, 1), DAY)
end

-- Remove a session's ended processes, except for the newest `keep_count`.
local function forget_processes(account, record_key, keep_count)
  for _, id in ipairs(redis.call('ZRANGE', record_key .. ':processes', 0, -keep_count - 1)) do
    local process_key = record_key .. ':process:' .. id
    redis.call('UNLINK', process_key)
    refund(account, ledger_name(process_key))
    remove_droppable(account, process_key .. ':log')
    redis.call('ZREM', record_key .. ':processes', id)
  end
end

-- Store an ended process and its log, and emit `event`, if there is one, the first time. The log has a key of
-- its own so that it can be dropped.
local function store_ended_process(session_ref, id, process_json, event, log)
  local MAX_ENDED_PROCESSES, PROCESS_KEY_BYTES, LOG_KEY_BYTES = 64, 400, 300
  local record_key = resolve_session_ref(session_ref)
  if not record_key then
    return
  end
  local index_key, process_key = record_key .. ':processes', record_key .. ':process:' .. id
  local is_first_report = write_with_ttl('ZADD', index_key, ENDED_PROCESS_TTL, 'NX', now, id) == 1
  if is_first_report and event then
    emit_session_event(record_key, 'process_exited', event)
  end
  local account = find_account(record_key)
  local ttl = math.floor((redis.call('ZSCORE', index_key, id) - now) / 1000) + ENDED_PROCESS_TTL
  if not IS_FULL and ttl > 0 and not exceeded_ceiling(account) then
    redis.call('SET', process_key, process_json, 'EX', ttl)
    charge(account, ledger_name(process_key), PROCESS_KEY_BYTES + allocated_bytes(#process_json), ttl)
    if log then
      local log_key = process_key .. ':log'
      redis.call('SET', log_key, log, 'EX', ttl)
      charge(account, ledger_name(log_key), LOG_KEY_BYTES + allocated_bytes(#log), ttl, DROPPABLE)
    end
  end
  forget_processes(account, record_key, MAX_ENDED_PROCESSES)
end

-- End a process whose guest never reported its end. `start` is the value from `processes:<id>`, in which
-- `shell` is the stored name of the session ref.
local function lose_process(start)
  local LOST_TEXT = 'It was lost with its environment, and so was its output.'
  local process = start.process
  process.exit_code, process.output, process.ending = -1, LOST_TEXT, 'lost'
  process.uptime = math.max(0, now / 1000 - process.started_at)
  local event = start.notify and cjson.encode(
    {call_id = start.call_id, process_id = process.id, exit_code = process.exit_code, text = LOST_TEXT})
  store_ended_process(start.shell, process.id, cjson.encode(process), event)
end

local function lose_processes(environment_id)
  for _, start in ipairs(redis.call('HVALS', key('processes', environment_id))) do
    skip_newer_format(lose_process, cjson.decode(start))
  end
  redis.call('DEL', key('processes', environment_id))
end
