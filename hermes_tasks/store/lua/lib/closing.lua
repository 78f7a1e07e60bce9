-- Closes a session and its descendants.
---@uses session_tree, finish, processes

-- Remove the keys of a session and its descendants, except a root's own record. Return the set of their
-- keys and the list of their session refs.
local function remove_subtree(session_key, account)
  local root, closed, session_refs = account.session, {}, {}

  local function remove(member)
    local record_key = key('session', member)
    for _, child in ipairs(redis.call('SMEMBERS', record_key .. ':children')) do
      remove(child)
    end
    local session_ref = member .. '.' .. (read_field(record_key, 'token') or '')
    closed[member] = true
    table.insert(session_refs, session_ref)
    redis.call('DEL', record_key .. ':children', record_key .. ':events')
    refund(account, ledger_name(record_key .. ':events'))
    forget_processes(account, record_key, 0)
    remove_pending_proposals(account, member)
    redis.call('HDEL', key('session', root, 'seen_files'), session_ref)
    notify(record_key .. ':events:watchers', record_key .. ':events')
    if member ~= root then
      redis.call('DEL', record_key)
    end
  end

  remove(session_key)
  return closed, session_refs
end

-- Close a session and its descendants: cancel their calls and free their names. If a worker may still hold
-- something of theirs, send it a last call with the id `last_call_id`. Return whether that call went to a
-- live owner, and so is worth waiting for.
local function close_session(session_key, last_call_id)
  local lineage = read_lineage(session_key)
  if not lineage then
    return false
  end
  local root = lineage[#lineage].key
  local root_key = key('session', root)
  local root_record = read_session_with_owner(root, 'profile', 'name', 'token', 'environment')
  local account = {session = root, profile = root_record.profile}
  local closed, session_refs = remove_subtree(session_key, account)

  local function cancel_if_closed(id)
    if closed[read_field(key('call', id), 'member') or root] then
      if cancel_call(id, 'session_closed') == 'running' then
        redis.call('HSET', key('call', id), 'closed_by', last_call_id)
      end
    end
  end
  for _, id in ipairs(redis.call('SMEMBERS', root_key .. ':calls')) do
    skip_newer_format(cancel_if_closed, id)
  end

  local last_call = {session = root, profile = root_record.profile, task = 'call_tool', label = '{}'}
  if session_key ~= root then
    redis.call('SREM', key('session', lineage[1].parent, 'children'), session_key)
    if not root_record.environment then
      return false
    end
  else
    remove_droppable(account, root_key .. ':seen_files')
    if root_record.environment then -- so that a sweep ends it if the last call never runs
      redis.call('ZADD', key('environments'), 'XX', now + TIMINGS_MS.lease, root_record.environment)
    end
    if not has_recorded_owner(root_record) then
      redis.call('DEL', root_key)
      return false
    end
    -- The last call needs the record, and the session's name must be free at once. So the record moves to
    -- another key, which `finish_call` deletes.
    cancel_owner_recheck(root)
    last_call.session = root .. '.' .. root_record.token
    redis.call('RENAME', root_key, key('session', last_call.session))
    redis.call('EXPIRE', key('session', last_call.session), RESULT_TTL)
  end
  local operation = session_key == root and 'close' or 'close_children'
  -- `shells` is the stored name for the refs of the closed sessions.
  create_call(last_call_id, last_call, 'tool', 'session.close', 'operation', operation,
    'arguments', cjson.encode({shells = session_refs}), 'name', root_record.name, 'is_unaudited', 1)
  dispatch(last_call_id, last_call)
  local was_sent = read_field(key('call', last_call_id), 'queue') ~= ''
  return was_sent and has_live_owner(last_call.session)
end
