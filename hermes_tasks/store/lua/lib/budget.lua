-- uses: limits
-- What each root session and each profile has stored, and keeping that within their budgets.
--
-- A session's ledger has an entry for each thing that it stored, with its size and when it expires. The totals change
-- only together with an entry, and `expire_ledgers` takes out the entries that have expired, so they cannot drift.
-- An `owner` is anything with a root's `session` and its `profile`, such as a call.

local MIB, RECORD_BYTES = 1024 * 1024, 900
local WHOLE_PROFILE = '*'
local UNREAD_MS = 5 * 60 * 1000 -- how long a result waits for its caller before it may be dropped
local DROPS_AT_ONCE, EXPIRIES_AT_ONCE, LARGEST_SESSIONS = 500, 2000, 16
-- An entry is in one of three sets: never dropped, free to drop, or a result that has not been read.
local KEPT, DROPPABLE, UNREAD = '', ':droppable', ':unread'
local LEDGER_SETS = {KEPT, DROPPABLE, UNREAD}

local function ledger(owner, part)
  return key('results', owner.session) .. part
end

-- Redis rounds an allocation up, by an eighth on average.
local function allocated(length)
  return length + math.floor(length / 8)
end

local function renew_ledger(owner)
  for _, name in ipairs({ledger(owner, ':bytes'), key('stored', owner.profile), key('expiring')}) do
    redis.call('EXPIRE', name, SESSION_TTL)
  end
end

local function add_to_totals(owner, change)
  local totals = key('stored', owner.profile)
  local own
  for _, name in ipairs({WHOLE_PROFILE, owner.session}) do
    own = tonumber(redis.call('ZINCRBY', totals, change, name))
    if own <= 0 then
      redis.call('ZREM', totals, name)
    end
  end
  if own == change then
    renew_ledger(owner)
  end
end

local function size_of(owner, name)
  return tonumber(redis.call('HGET', ledger(owner, ':bytes'), name)) or 0
end

local function resize(owner, name, bytes)
  local before = size_of(owner, name)
  redis.call('HSET', ledger(owner, ':bytes'), name, bytes)
  add_to_totals(owner, bytes - before)
  return before
end

-- A ledger is looked at daily at least, which renews its keys.
local function schedule_expiry(owner, time, ...)
  local arguments = {...}
  table.insert(arguments, math.min(time, now + UNFINISHED_TTL * 1000))
  table.insert(arguments, owner.profile .. ' ' .. owner.session)
  redis.call('ZADD', key('expiring'), unpack(arguments))
end

-- Enters what is stored under `name`, a key without its namespace, or changes its entry.
local function charge(owner, name, bytes, ttl, set)
  schedule_expiry(owner, now + ttl * 1000, 'LT')
  if resize(owner, name, bytes) > 0 and set and set ~= KEPT then
    redis.call('ZREM', ledger(owner, KEPT), name)
  end
  write_with_ttl('ZADD', ledger(owner, set or KEPT), SESSION_TTL, now + ttl * 1000, name)
end

local function discharge(owner, name, set)
  local bytes = size_of(owner, name)
  redis.call('ZREM', ledger(owner, set or KEPT), name)
  if redis.call('HDEL', ledger(owner, ':bytes'), name) == 1 then
    add_to_totals(owner, -bytes)
    if redis.call('EXISTS', ledger(owner, ':bytes')) == 0 then
      redis.call('ZREM', key('expiring'), owner.profile .. ' ' .. owner.session)
    end
  end
end

local function move_entry(owner, name, from, to)
  local expiry = redis.call('ZSCORE', ledger(owner, from), name)
  if expiry then
    redis.call('ZREM', ledger(owner, from), name)
    write_with_ttl('ZADD', ledger(owner, to), SESSION_TTL, expiry, name)
  end
  return expiry
end

local function first_entry(owner, set)
  local first = redis.call('ZRANGE', ledger(owner, set), 0, 0, 'WITHSCORES')
  return first[1], tonumber(first[2])
end

local function usage(owner)
  local totals = redis.call('ZMSCORE', key('stored', owner.profile), owner.session, WHOLE_PROFILE)
  return tonumber(totals[1]) or 0, tonumber(totals[2]) or 0
end

-- Gives how many entries it took out.
local function expire_ledger(owner, most)
  local count, soonest = 0, math.huge
  for _, set in ipairs(LEDGER_SETS) do
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', ledger(owner, set), '-inf', now, 'LIMIT', 0, most)) do
      discharge(owner, name, set)
      count = count + 1
    end
    soonest = math.min(soonest, select(2, first_entry(owner, set)) or math.huge)
    redis.call('EXPIRE', ledger(owner, set), SESSION_TTL)
  end
  if soonest < math.huge then
    schedule_expiry(owner, soonest)
    renew_ledger(owner)
  else
    add_to_totals(owner, -usage(owner)) -- more than nothing only if the ledger itself has expired
    redis.call('DEL', ledger(owner, ':bytes'))
    redis.call('ZREM', key('expiring'), owner.profile .. ' ' .. owner.session)
  end
  return count
end

local function expire_ledgers()
  local left = EXPIRIES_AT_ONCE
  for _, due in ipairs(redis.call('ZRANGEBYSCORE', key('expiring'), '-inf', now, 'LIMIT', 0, left / 2)) do
    local profile, session = string.match(due, '^(.+) (%S+)$')
    local _, count = isolated(expire_ledger, {profile = profile, session = session}, left)
    left = left - math.max(count or 1, 1)
    if left <= 0 then
      return
    end
  end
end

-- A finished call keeps its record and the first line of its result, which says how it ended.
local function drop_call_output(name)
  local ending = string.match(redis.call('GETRANGE', key(name, 'result'), 0, 999), '^[^\n]*\n')
  redis.call('UNLINK', key(name, 'events'))
  if ending and redis.call('EXISTS', key(name)) == 1 then
    redis.call('SET', key(name, 'result'), ending, 'KEEPTTL')
    redis.call('HSET', key(name), 'has_gap', 1)
  end
end

-- Says whether the session had anything that may be dropped.
local function drop_oldest(owner)
  local set, name, expiry = UNREAD, first_entry(owner, UNREAD)
  local other, other_expiry = first_entry(owner, DROPPABLE)
  if not name or expiry - RESULT_TTL * 1000 + UNREAD_MS > now or (other and other_expiry <= expiry) then
    set, name = DROPPABLE, other
  end
  if name and string.find(name, '^call:') then
    drop_call_output(name)
    resize(owner, name, RECORD_BYTES)
    move_entry(owner, name, set, KEPT)
  elseif name then
    redis.call('UNLINK', key(name))
    discharge(owner, name, set)
  end
  return name ~= nil
end

local function budgets(owner)
  local limits = limits_of(owner.profile)
  return (limits.session.stored_megabytes or math.huge) * MIB, (limits.stored_megabytes or math.huge) * MIB
end

-- Only a session that holds more than this pays for its profile's being full.
local function equal_share(owner)
  return select(2, budgets(owner)) / math.max(redis.call('ZCARD', key('stored', owner.profile)) - 1, 1)
end

-- Drops from the largest session that has anything to drop. `spent` has those that have nothing.
local function drop_from_profile(owner, spent)
  local share = equal_share(owner)
  local largest = redis.call('ZREVRANGEBYSCORE', key('stored', owner.profile), '+inf', '(' .. share,
    'LIMIT', 0, LARGEST_SESSIONS + 1)
  table.insert(largest, usage(owner) > share and owner.session or WHOLE_PROFILE)
  for _, session in ipairs(largest) do
    if not spent[session] and drop_oldest({profile = owner.profile, session = session}) then
      return true
    end
    spent[session] = true
  end
  return false
end

-- Drops output until the session and its profile are within their budgets. Gives what they then hold, and whether
-- there is more to drop.
local function make_room(owner)
  local own_budget, profile_budget = budgets(owner)
  local spent, own, total = {[WHOLE_PROFILE] = true}
  for _ = 1, DROPS_AT_ONCE do
    own, total = usage(owner)
    if not (own > own_budget and drop_oldest(owner) or total > profile_budget and drop_from_profile(owner, spent)) then
      return own, total, false
    end
  end
  return own, total, true
end

-- Work that has been accepted may go this far past a budget.
local function ceiling(budget)
  return budget * 1.25 + 16 * MIB
end

-- Makes room, and gives the limit that the session is still past, if there is one.
local function exceeded_budget(owner, is_accepted)
  local own, total, has_more = make_room(owner)
  if has_more and not is_accepted then
    return nil
  end
  local limits, own_most, most = limits_of(owner.profile), budgets(owner)
  -- One session cannot take its profile as far as this, even with the largest result on top of its ceiling.
  local is_flooded = total > ceiling(most) + 96 * MIB
  if is_accepted then
    own_most, most = ceiling(own_most), ceiling(most)
  end
  if own > own_most then
    return overload('limits.session.stored_megabytes', limits.session.stored_megabytes, 30000)
  elseif is_flooded or total > most and own > equal_share(owner) then
    return overload('limits.stored_megabytes', limits.stored_megabytes, 30000)
  end
end

local function exceeded_ceiling(owner)
  return exceeded_budget(owner, true)
end
