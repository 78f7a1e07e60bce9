-- Read a page of root sessions, newest first. It checks a bounded number of entries of the smallest index.
---@uses summaries
---@param profile string?
---@param labels string  As JSON. A session must have all of them.
---@param cursor string?  From the previous page.
---@param limit number  How many entries to check.
---@return {the next cursor, or nil after the last page, {{id as JSON, profile, labels as JSON or nil, when it
--     was last used, 1 if it has an environment, calls, CPU milliseconds, stored bytes}, ...}}

local TIME_DIGITS = 16
local required_keys, smallest_key, smallest_size = list_index_keys(profile, labels), nil, math.huge
for _, index_key in ipairs(required_keys) do
  local size = redis.call('ZCARD', index_key)
  if size < smallest_size then
    smallest_key, smallest_size = index_key, size
  end
end

local function matches(member)
  for position = 2, #required_keys do -- the first has every session
    local index_key = required_keys[position]
    if index_key ~= smallest_key and not redis.call('ZSCORE', index_key, member) then
      return false
    end
  end
  return true
end

local function read_row(root, member)
  local summary = read_fields(key('summary', root),
    'id', 'profile', 'labels', 'created', 'used', 'calls', 'cpu_ms', 'stored_bytes')
  if (summary.created or '') .. root ~= member then -- something else has removed the summary
    redis.call('ZREM', smallest_key, member)
    return nil
  end
  local session = read_fields(key('session', root), 'token', 'environment')
  if not (session.token or session_exists(root)) then
    remove_summary(root)
    return nil
  end
  return {summary.id, summary.profile, summary.labels, summary.used, session.environment and 1 or 0,
    summary.calls or 0, summary.cpu_ms or 0, summary.stored_bytes or 0}
end

local start = cursor and '(' .. cursor or '+'
local members = redis.call('ZREVRANGEBYLEX', smallest_key, start, '-', 'LIMIT', 0, limit)
local rows = {}
for _, member in ipairs(members) do
  if matches(member) then
    rows[#rows + 1] = read_row(string.sub(member, TIME_DIGITS + 1), member)
  end
end
return {#members == limit and members[limit], rows}
