-- Close a session and remove its results. For a root, also ask every place and store to remove its files.
---@uses closing, deletions, migration, summaries
---@param session_key string
---@param root string  The key of the session's root, which may be the session itself.
---@param profile string
---@param last_call_id string  As for close_session.lua.
---@param only_if_known boolean  If Redis has no trace of the session, only ask the stores whether they have it.
---@return {1 if the last call was sent to a live owner, 1 if the session was known, {the places that were
--     asked}, the entry in the log of deletions or ''}, or 'older' while a worker of an earlier format is alive.

local account = {session = root, profile = profile}

-- Add the keys of a session and its descendants to a set, and return the set.
local function collect_subtree(member, subtree)
  subtree[member] = true
  for _, child in ipairs(redis.call('SMEMBERS', key('session', member, 'children'))) do
    collect_subtree(child, subtree)
  end
  return subtree
end

-- Remove a ledger entry and its keys, if it is a call, an approval or a proposal of the subtree. The other
-- entries go when the session is closed, or when their calls end.
local function remove_result(name, set, subtree)
  local kind = string.match(name, '^%l+')
  if kind ~= 'call' and kind ~= 'approval' and kind ~= 'proposal' then
    return
  end
  local member, state, idempotency = unpack(redis.call('HMGET', key(name), 'member', 'state', 'idempotency'))
  if (session_key == root or subtree[member]) and (state or 'done') == 'done' then
    if idempotency and key('call', redis.call('GET', idempotency) or '') == key(name) then
      redis.call('DEL', idempotency)
    end
    redis.call('UNLINK', key(name), key(name, 'events'), key(name, 'result'))
    refund(account, name, set)
  end
end

-- Remove the finished calls' results, and mark the unfinished calls so that theirs are kept only briefly.
local function remove_results(subtree)
  for _, set in ipairs(LEDGER_SETS) do
    for _, name in ipairs(redis.call('ZRANGE', ledger_key(account, set), 0, -1)) do
      remove_result(name, set, subtree)
    end
  end
  for _, id in ipairs(redis.call('SMEMBERS', key('session', root, 'calls'))) do
    if subtree[redis.call('HGET', key('call', id), 'member') or ''] then
      redis.call('HSET', key('call', id), 'is_deleted', 1)
    end
  end
end

-- Ask every place that may have the files to remove them, and return those places. `session_place` is the
-- place in the session's own record, if it had one.
local function request_removal(session_place)
  local workspace, fleet = read_workspace(root), read_fleet_view(profile)
  local places = workspace.copies -- used as a set
  places[session_place or UNREACHED] = true
  for _, worker in ipairs(fleet.workers) do
    places[worker.place] = true
  end
  places[UNREACHED] = nil
  local asked, deletion_ttl = {}, SESSION_TTL
  for place in pairs(places) do
    local work = 'remove ' .. (workspace.environment or '')
    write_with_ttl('HSET', key('place', place, 'work'), YEAR, root, work)
    mark_work_urgent(place, root)
    table.insert(asked, place)
    if not fleet.live_places[place] then
      deletion_ttl = YEAR
    end
  end
  local deleted_key = key('deleted', root)
  redis.call('SET', deleted_key, now, 'EX', math.max(deletion_ttl, redis.call('TTL', deleted_key)))
  redis.call('DEL', key('workspace', root))
  redis.call('ZREM', key('workspaces'), root)
  redis.call('ZREM', key('unlocated'), root)
  return asked
end

local function list_own_stores()
  local head, stores = read_head(root), {}
  for _, field in ipairs({'store', 'snapshots'}) do
    stores[#stores + 1] = head[field] or nil
  end
  return stores
end

local function delete()
  local traces = {key('session', session_key), key('workspace', root), ledger_key(account, ':bytes')}
  local is_known = redis.call('EXISTS', unpack(traces)) > 0 or redis.call('ZSCORE', key('unlocated'), root)
    or session_exists(root)
  if has_older_worker() then
    return 'older'
  end
  if only_if_known and not is_known then
    return {0, 0, {}, log_deletion(root, {}, true)}
  end
  remove_results(collect_subtree(session_key, {}))
  local session_place = read_field(key('session', root), 'place')
  local was_sent = close_session(session_key, last_call_id)
  remove_summary(session_key)
  local places, log_entry = {}, ''
  if session_key == root then
    log_entry = log_deletion(root, list_own_stores(), false)
    places = request_removal(session_place)
  end
  return {was_sent and 1 or 0, is_known and 1 or 0, places, log_entry}
end

local reply = delete()
admit_pending()
return reply
