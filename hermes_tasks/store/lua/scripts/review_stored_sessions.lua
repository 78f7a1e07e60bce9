-- Decide what becomes of some sessions that a snapshot store has, and end those whose retention is over.
--
-- An ended session counts as deleted from this moment. So an environment that starts now finds no head,
-- however long it takes to remove the records, and one that has started earlier prevents the end.
---@uses placement, migration
---@param store_id string
---@param default_retention number  In seconds, for a session of an unknown profile that has no head.
---@param sessions {root, profile, generation, time, retention, has_snapshots}[]  `time` is that of the newest
--     record, in milliseconds. `generation` and `retention` are the head's. They and `profile` may be empty.
---@return For each session {verdict, the time of its last deletion or 0, for how many seconds its profile keeps
--     unnamed snapshots, or nil}. The verdict is 'ended', 'deleted', 'unregistered', 'unlisted' or 'kept'.

local function is_in_use(root, head)
  return read_field(key('session', root), 'environment')
    or redis.call('EXISTS', key('environment', head.writer or ''), key('session', root, 'calls')) > 0
end

local function end_session(root)
  local deleted_key = key('deleted', root)
  redis.call('SET', deleted_key, now, 'EX', math.max(SESSION_TTL, redis.call('TTL', deleted_key)))
  redis.call('HDEL', key('workspace', root), 'store', 'head', 'live', 'portable', 'saved', 'untold', 'snapshots')
  remove_workspace_if_unused(root, read_workspace(root))
  record_stored_bytes(root, 0, true)
end

local function review(root, session)
  local head, summary = read_head(root), read_fields(key('summary', root), 'profile', 'used')
  local profile = session.profile ~= '' and session.profile or summary.profile or read_workspace(root).profile
  local published = redis.call('HGET', key('pruning', store_id), 'retention:' .. (profile or ''))
  local retention, snapshot_retention = string.match(published or '', '^(%S+) (%S+)$')
  retention = tonumber(retention) or tonumber(session.retention) or default_retention
  local deleted_at, time = tonumber(redis.call('GET', key('deleted', root))) or 0, tonumber(session.time)
  local function reply(verdict)
    return {verdict, deleted_at, snapshot_retention or false}
  end

  if time <= deleted_at then
    return reply('deleted')
  end
  local generation = tonumber(session.generation) or 0
  if generation > math.max(tonumber(head.generation) or 0, deleted_at * 1000) then
    return reply('unregistered')
  end
  local retention_end = read_retention_end(root)
  if not retention_end then
    retain_workspace(root, retention)
  elseif retention_end <= now and not is_in_use(root, head) then
    -- Redis may be behind the store, and no environment renews the retention of a borrowed folder.
    local remaining_ms = math.max(time, tonumber(summary.used) or 0) + retention * 1000 - now
    if remaining_ms <= 0 then
      end_session(root)
      return reply('ended')
    end
    retain_workspace(root, remaining_ms / 1000)
  end
  if session.has_snapshots ~= '' and not head.snapshots then
    write_workspace(root, read_workspace(root).copies, 'snapshots', store_id)
  end
  return reply(summary.profile and 'kept' or 'unlisted')
end

local replies, may_review = {}, not has_older_worker()
for index, session in ipairs(sessions) do
  local succeeded, reply = false, nil
  if may_review then
    succeeded, reply = skip_newer_format(review, session.root, session)
  end
  replies[index] = succeeded and reply or {'kept', 0, false}
end
return replies
