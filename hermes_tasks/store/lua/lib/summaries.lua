-- The summaries of root sessions, and the indexes from which they are listed.
--
-- A summary outlives its session's record. The session exists while it is open, and after that until its
-- retention ends. These are the summary's fields:
--
--   profile       The session's profile.
--   id            The id with which it was opened, whole, as JSON.
--   labels        As JSON. It is missing until labels have been given.
--   created       When the session was first opened, in microseconds, as 16 digits.
--   used          When its last call was submitted.
--   kept_until    When its retention ends. Unlike the score in `workspaces`, it stays if the files go early.
--   calls, cpu_ms, stored_bytes  Its usage.
--
-- An index is sorted by its members, which are `created` followed by the root. A session therefore has the
-- same position in every index, and never moves.

-- Return the keys of the indexes for a profile and for labels, either of which may be nil.
local function list_index_keys(profile_name, labels_json)
  local index_keys = {key('index', 'all')}
  if profile_name then
    table.insert(index_keys, key('index', 'profile', profile_name))
  end
  for label, value in pairs(cjson.decode(labels_json or '{}')) do
    table.insert(index_keys, key('index', 'label', redis.sha1hex(label .. '=' .. value)))
  end
  return index_keys
end

local function has_summary(root)
  return redis.call('EXISTS', key('summary', root)) == 1
end

-- Return the time until which a session exists if it is not used again. It is in the past for an unknown one.
local function read_session_end(root)
  local open_ms = redis.call('PTTL', key('session', root))
  return math.max(
    open_ms == -2 and 0 or now + math.max(open_ms, 1),
    tonumber(read_field(key('summary', root), 'kept_until')) or 0,
    tonumber(redis.call('ZSCORE', key('workspaces'), root)) or 0)
end

local function session_exists(root)
  return read_session_end(root) > now
end

local function schedule_summary_check(root)
  write_with_ttl('ZADD', key('summaries'), INDEX_TTL, read_session_end(root), root)
end

-- Enter a session in the indexes that its summary calls for, or with `is_entered` false, take it out of them.
local function update_indexes(root, is_entered)
  local summary = read_fields(key('summary', root), 'profile', 'labels', 'created')
  if not summary.created then
    return
  end
  for _, index_key in ipairs(list_index_keys(summary.profile, summary.labels)) do
    if is_entered then
      write_with_ttl('ZADD', index_key, INDEX_TTL, 0, summary.created .. root)
    else
      redis.call('ZREM', index_key, summary.created .. root)
    end
  end
end

local function remove_summary(root)
  update_indexes(root, false)
  redis.call('DEL', key('summary', root))
  redis.call('ZREM', key('summaries'), root)
end

-- Give a root a summary, unless it has one. `used` is for a session that was last used before now.
local function create_summary(root, profile_name, id_json, used)
  if has_summary(root) then
    return
  end
  local created = used and string.format('%013d000', math.min(used, now)) or next_token()
  write_with_ttl('HSET', key('summary', root), INDEX_TTL,
    'format', FORMAT, 'profile', profile_name, 'id', id_json, 'created', created, 'used', used or now)
  update_indexes(root, true)
  schedule_summary_check(root)
end

-- Replace a root's labels. With `only_if_unset`, keep any that it has been given.
local function set_labels(root, labels_json, only_if_unset)
  local stored = read_field(key('summary', root), 'labels')
  if stored ~= labels_json and not (stored and only_if_unset) then
    update_indexes(root, false)
    redis.call('HSET', key('summary', root), 'labels', labels_json)
    update_indexes(root, true)
  end
end

-- Have a root's summary last until this time, or for as long as the session is open.
local function keep_summary_until(root, time)
  if has_summary(root) then
    write_with_ttl('HSET', key('summary', root), INDEX_TTL, 'kept_until', time)
    schedule_summary_check(root)
  end
end

-- Keep the summary of a root that has just been closed, even if no retention applies to it.
local function keep_closed_summary(root)
  local session_end = read_session_end(root)
  keep_summary_until(root, session_end > now and session_end or now + SESSION_TTL * 1000)
end

-- Remove the summaries of up to `limit` sessions that have expired.
local function remove_expired_summaries(limit)
  local function check(root)
    if session_exists(root) then
      schedule_summary_check(root)
    else
      remove_summary(root)
    end
  end
  for _, root in ipairs(redis.call('ZRANGEBYSCORE', key('summaries'), '-inf', now, 'LIMIT', 0, limit)) do
    if not skip_newer_format(check, root) then -- it must not hold up the others
      redis.call('ZADD', key('summaries'), now + DAY * 1000, root)
    end
  end
end

local function count_call(root)
  if has_summary(root) then
    redis.call('HINCRBY', key('summary', root), 'calls', 1)
    redis.call('HSET', key('summary', root), 'used', now)
  end
end

-- Add to the bytes that a root has in the snapshot store, or with `is_total`, replace them.
local function record_stored_bytes(root, bytes, is_total)
  if has_summary(root) then
    local command = is_total and 'HSET' or 'HINCRBY'
    redis.call(command, key('summary', root), 'stored_bytes', string.format('%d', bytes))
  end
end
