-- Counts the bytes that each root session and each profile has stored, and keeps them within their budgets.
--
-- A root's ledger has an entry for each key that its session tree stored, with the key's size and expiry. An
-- entry's `name` is the key without its namespace. The totals change only together with an entry, and
-- `expire_ledgers` removes the entries of expired keys, so the totals cannot drift.
--
-- An `account` says whose ledger is meant. It is any table with a root's key as `session`, and a `profile`.
-- A call's record is one.
---@uses limits

local MIB = 1024 * 1024
local RECORD_BYTES = 900 -- about what a small record takes, with its ledger entry
local LARGE_BYTES = 16 * 1024 -- arguments and outcomes below this size are not checked against a limit
local PROFILE_TOTAL = '*'

-- An entry is in one of three sets. The constants are the suffixes of the sets' keys.
local KEPT = '' -- never dropped
local DROPPABLE = ':droppable' -- may be dropped to make room
local UNREAD = ':unread' -- a result that its caller has not read yet
local LEDGER_SETS = {KEPT, DROPPABLE, UNREAD}

local function ledger_key(account, suffix)
  return key('results', account.session) .. suffix
end

-- Estimate the memory that a string takes. Redis rounds an allocation up, by an eighth on average.
local function allocated_bytes(length)
  return length + math.floor(length / 8)
end

local function renew_ledger(account)
  redis.call('EXPIRE', ledger_key(account, ':bytes'), SESSION_TTL)
  redis.call('EXPIRE', key('stored', account.profile), SESSION_TTL)
  redis.call('EXPIRE', key('expiring'), SESSION_TTL)
end

local function add_to_totals(account, change)
  local totals = key('stored', account.profile)
  local total
  for _, member in ipairs({PROFILE_TOTAL, account.session}) do
    total = tonumber(redis.call('ZINCRBY', totals, change, member))
    if total <= 0 then
      redis.call('ZREM', totals, member)
    end
  end
  if total == change then -- the session's first entry, so the keys may be new
    renew_ledger(account)
  end
end

local function charged_bytes(account, name)
  return tonumber(redis.call('HGET', ledger_key(account, ':bytes'), name)) or 0
end

-- Set an entry's size, and return its previous size.
local function resize_entry(account, name, bytes)
  local previous = charged_bytes(account, name)
  redis.call('HSET', ledger_key(account, ':bytes'), name, bytes)
  add_to_totals(account, bytes - previous)
  return previous
end

-- Have `expire_ledgers` visit the ledger at `time`. It visits at least daily, which renews the ledger's
-- keys. `...` are options for ZADD.
local function schedule_expiry(account, time, ...)
  local arguments = {...}
  table.insert(arguments, math.min(time, now + DAY * 1000))
  table.insert(arguments, account.profile .. ' ' .. account.session)
  redis.call('ZADD', key('expiring'), unpack(arguments))
end

-- Add or update the entry for a key that expires in `ttl` seconds. `set` is KEPT by default.
local function charge(account, name, bytes, ttl, set)
  schedule_expiry(account, now + ttl * 1000, 'LT')
  if resize_entry(account, name, bytes) > 0 and set and set ~= KEPT then
    redis.call('ZREM', ledger_key(account, KEPT), name)
  end
  write_with_ttl('ZADD', ledger_key(account, set or KEPT), SESSION_TTL, now + ttl * 1000, name)
end

-- Remove the entry for a key that is gone.
local function refund(account, name, set)
  local bytes = charged_bytes(account, name)
  redis.call('ZREM', ledger_key(account, set or KEPT), name)
  if redis.call('HDEL', ledger_key(account, ':bytes'), name) == 1 then
    add_to_totals(account, -bytes)
    if redis.call('EXISTS', ledger_key(account, ':bytes')) == 0 then
      redis.call('ZREM', key('expiring'), account.profile .. ' ' .. account.session)
    end
  end
end

-- Move an entry to another set. Return false if it was not in `from_set`.
local function move_entry(account, name, from_set, to_set)
  local expiry = redis.call('ZSCORE', ledger_key(account, from_set), name)
  if expiry then
    redis.call('ZREM', ledger_key(account, from_set), name)
    write_with_ttl('ZADD', ledger_key(account, to_set), SESSION_TTL, expiry, name)
  end
  return expiry
end

-- Return the name and the expiry of the set's entry that expires first.
local function first_entry(account, set)
  local first = redis.call('ZRANGE', ledger_key(account, set), 0, 0, 'WITHSCORES')
  return first[1], tonumber(first[2])
end

-- Return the bytes that the session has stored, and those that its whole profile has.
local function read_usage(account)
  local totals = redis.call('ZMSCORE', key('stored', account.profile), account.session, PROFILE_TOTAL)
  return tonumber(totals[1]) or 0, tonumber(totals[2]) or 0
end

-- Remove up to `limit` expired entries from each of a ledger's sets, and return how many were removed.
local function expire_ledger(account, limit)
  local count, next_expiry = 0, math.huge
  for _, set in ipairs(LEDGER_SETS) do
    local set_key = ledger_key(account, set)
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', set_key, '-inf', now, 'LIMIT', 0, limit)) do
      refund(account, name, set)
      count = count + 1
    end
    local _, expiry = first_entry(account, set)
    next_expiry = math.min(next_expiry, expiry or math.huge)
    redis.call('EXPIRE', set_key, SESSION_TTL)
  end
  if next_expiry < math.huge then
    schedule_expiry(account, next_expiry)
    renew_ledger(account)
  else
    local remainder = read_usage(account) -- above zero only if the ledger's own keys have expired
    add_to_totals(account, -remainder)
    redis.call('DEL', ledger_key(account, ':bytes'))
    redis.call('ZREM', key('expiring'), account.profile .. ' ' .. account.session)
  end
  return count
end

-- Remove expired entries from the ledgers that are due, as many as one script can afford.
local function expire_ledgers()
  local MAX_EXPIRIES = 2000
  local remaining = MAX_EXPIRIES
  local due = redis.call('ZRANGEBYSCORE', key('expiring'), '-inf', now, 'LIMIT', 0, MAX_EXPIRIES / 2)
  for _, member in ipairs(due) do
    local profile, root = string.match(member, '^(.+) (%S+)$')
    local _, count = run_isolated(expire_ledger, {profile = profile, session = root}, remaining)
    remaining = remaining - math.max(count or 1, 1)
    if remaining <= 0 then
      return
    end
  end
end

-- Drop a finished call's events and output. Its record stays, and so does the first line of its archive,
-- which says how it ended.
local function drop_call_output(name)
  local first_line = string.match(redis.call('GETRANGE', key(name, 'result'), 0, 999), '^[^\n]*\n')
  redis.call('UNLINK', key(name, 'events'))
  if first_line and redis.call('EXISTS', key(name)) == 1 then
    redis.call('SET', key(name, 'result'), first_line, 'KEEPTTL')
    redis.call('HSET', key(name), 'has_gap', 1)
  end
end

-- Drop the session's oldest data that may be dropped. Return false if it has none.
local function drop_oldest(account)
  local UNREAD_GRACE_MS = 5 * 60 * 1000 -- an unread result is safe for this long
  local unread, unread_expiry = first_entry(account, UNREAD)
  local droppable, droppable_expiry = first_entry(account, DROPPABLE)
  local may_drop_unread = unread and unread_expiry - RESULT_TTL * 1000 + UNREAD_GRACE_MS <= now
  local set, name = DROPPABLE, droppable
  if may_drop_unread and not (droppable and droppable_expiry <= unread_expiry) then
    set, name = UNREAD, unread
  end
  if not name then
    return false
  end
  if string.find(name, '^call:') then
    drop_call_output(name)
    resize_entry(account, name, RECORD_BYTES)
    move_entry(account, name, set, KEPT)
  else
    redis.call('UNLINK', key(name))
    refund(account, name, set)
  end
  return true
end

-- Return the session's budget and its profile's, in bytes.
local function read_budgets(account)
  local limits = read_limits(account.profile)
  return (limits.session.stored_megabytes or math.huge) * MIB, (limits.stored_megabytes or math.huge) * MIB
end

-- Return the profile's budget divided among its sessions. When the profile is full, only sessions that hold
-- more than this lose data or are refused.
local function equal_share(account)
  local _, profile_budget = read_budgets(account)
  local session_count = redis.call('ZCARD', key('stored', account.profile)) - 1 -- less PROFILE_TOTAL
  return profile_budget / math.max(session_count, 1)
end

-- Drop one entry of the largest session that has anything to drop, and return whether there was one.
-- `exhausted` collects the sessions that have nothing.
local function drop_from_profile(account, exhausted)
  local MAX_CANDIDATES = 16
  local share = equal_share(account)
  local candidates = redis.call('ZREVRANGEBYSCORE', key('stored', account.profile), '+inf', '(' .. share,
    'LIMIT', 0, MAX_CANDIDATES + 1)
  if read_usage(account) > share then
    table.insert(candidates, account.session)
  end
  for _, root in ipairs(candidates) do
    if not exhausted[root] and drop_oldest({profile = account.profile, session = root}) then
      return true
    end
    exhausted[root] = true
  end
  return false
end

-- Drop data until the session and its profile are within their budgets. Return the bytes that each then
-- holds, and whether this stopped early with more left to drop.
local function make_room(account)
  local MAX_DROPS = 500
  local session_budget, profile_budget = read_budgets(account)
  local exhausted = {[PROFILE_TOTAL] = true}
  local session_bytes, profile_bytes
  for _ = 1, MAX_DROPS do
    session_bytes, profile_bytes = read_usage(account)
    local has_dropped = (session_bytes > session_budget and drop_oldest(account))
      or (profile_bytes > profile_budget and drop_from_profile(account, exhausted))
    if not has_dropped then
      return session_bytes, profile_bytes, false
    end
  end
  return session_bytes, profile_bytes, true
end

-- Return the ceiling of a budget: how much may be stored for work that has already been accepted.
local function budget_ceiling(budget)
  return budget * 1.25 + 16 * MIB
end

-- Make room, and return the storage limit that the session still exceeds, or nil. With `is_accepted`, the
-- ceilings apply in place of the budgets. Without it, also return nil if more can still be dropped.
local function exceeded_budget(account, is_accepted)
  local RETRY_MS = 30000
  local session_bytes, profile_bytes, has_more_to_drop = make_room(account)
  if has_more_to_drop and not is_accepted then
    return nil
  end
  local limits = read_limits(account.profile)
  local session_max, profile_max = read_budgets(account)
  -- One session alone cannot take its profile this far, even with the largest result on top of its ceiling.
  local is_flooded = profile_bytes > budget_ceiling(profile_max) + 96 * MIB
  if is_accepted then
    session_max, profile_max = budget_ceiling(session_max), budget_ceiling(profile_max)
  end
  if session_bytes > session_max then
    return describe_limit('limits.session.stored_megabytes', limits.session.stored_megabytes, RETRY_MS)
  elseif is_flooded or (profile_bytes > profile_max and session_bytes > equal_share(account)) then
    return describe_limit('limits.stored_megabytes', limits.stored_megabytes, RETRY_MS)
  end
end

-- The same for data of a call that is already running.
local function exceeded_ceiling(account)
  return exceeded_budget(account, true)
end
