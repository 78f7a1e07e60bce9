-- uses: session_tree finish processes

-- Closes a session's children and then the session: their calls are cancelled and their names are free.
-- If a worker may hold something of theirs, a last call, `id`, tells it. Gives 1 if that is worth waiting for.
local function close_session(session, id)
  local record = key('session', session)
  local chain = lineage(session)
  if not chain then
    return 0
  end
  local root = chain[#chain].key
  local held = read_fields(key('session', root), 'profile', 'name', 'owner', 'token', 'environment')
  local closing, shells, owner = {}, {}, {session = root, profile = held.profile}

  local function close(member)
    local name = key('session', member)
    for _, child in ipairs(redis.call('SMEMBERS', name .. ':children')) do
      close(child)
    end
    closing[member] = true
    table.insert(shells, member .. '.' .. (read_field(name, 'token') or ''))
    redis.call('DEL', name .. ':children', name .. ':events')
    discharge(owner, ledger_name(name .. ':events'))
    forget_processes(owner, name, 0)
    redis.call('HDEL', key('session', root, 'seen_files'), shells[#shells])
    notify(name .. ':events:watchers', name .. ':events')
    if member ~= root then
      redis.call('DEL', name)
    end
  end

  local function cancel_if_closing(call)
    if closing[read_field(key('call', call), 'member') or root] then
      cancel(call, 'session_closed')
    end
  end

  close(session)
  for _, call in ipairs(redis.call('SMEMBERS', key('session', root, 'calls'))) do
    skip_newer_format(cancel_if_closing, call)
  end

  local call = {session = root, profile = held.profile, task = 'call_tool', label = '{}'}
  if session ~= root then
    redis.call('SREM', key('session', chain[1].parent, 'children'), session)
    if not held.environment then
      return 0
    end
  else
    remove_droppable(owner, record .. ':seen_files')
    if held.environment then -- so that a sweep ends it, should the last call never run
      redis.call('ZADD', key('environments'), 'XX', now + TIMINGS_MS.lease, held.environment)
    end
    if not held.owner then
      redis.call('DEL', record)
      return 0
    end
    -- The record moves aside, and goes when the last call has ended.
    redis.call('HDEL', record, 'recheck')
    call.session = root .. '.' .. held.token
    redis.call('RENAME', record, key('session', call.session))
    redis.call('EXPIRE', key('session', call.session), RESULT_TTL)
  end
  add_call(id, call, 'tool', 'session.close', 'operation', session == root and 'close' or 'close_children',
    'arguments', cjson.encode({shells = shells}), 'name', held.name, 'is_unaudited', 1)
  dispatch(id, call)
  local was_sent = read_field(key('call', id), 'queue') ~= ''
  return was_sent and is_live(read_field(key('session', call.session), 'owner') or '') and 1 or 0
end
