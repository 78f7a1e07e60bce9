-- uses: closing migration
-- Closes a session and removes its results. For a root, it also has every place remove the files.
-- Gives what `close_session` does, whether anything was known of the session, and those places.
local session, root, profile, id, only_if_known = unpack(ARGV, 2)
local owner = {session = root, profile = profile}
local is_known = redis.call('EXISTS', key('session', session), key('workspace', root), ledger(owner, ':bytes')) > 0
  or redis.call('ZSCORE', key('unlocated'), root)

local members = {}
local function add_member(member)
  members[member] = true
  for _, child in ipairs(redis.call('SMEMBERS', key('session', member, 'children'))) do
    add_member(child)
  end
end

-- The ledger's other entries go when the session is closed, or when their calls end.
local function remove_result(name, set)
  local kind = string.match(name, '^%l+')
  if kind ~= 'call' and kind ~= 'approval' and kind ~= 'proposal' then
    return
  end
  local member, state, idempotency = unpack(redis.call('HMGET', key(name), 'member', 'state', 'idempotency'))
  if (session == root or members[member]) and state ~= 'running' then
    if idempotency and key('call', redis.call('GET', idempotency) or '') == key(name) then
      redis.call('DEL', idempotency)
    end
    redis.call('UNLINK', key(name), key(name, 'events'), key(name, 'result'))
    discharge(owner, name, set)
  end
end

local function remove_results()
  for _, set in ipairs(LEDGER_SETS) do
    for _, name in ipairs(redis.call('ZRANGE', ledger(owner, set), 0, -1)) do
      remove_result(name, set)
    end
  end
  for _, call in ipairs(redis.call('SMEMBERS', key('session', root, 'calls'))) do
    if members[redis.call('HGET', key('call', call), 'member') or ''] then
      redis.call('HSET', key('call', call), 'is_deleted', 1)
    end
  end
end

local function remove_files(hinted_place)
  local workspace, outlook, ttl = read_workspace(root), read_fleet_view(profile), SESSION_TTL
  local places = workspace.copies
  places[hinted_place or UNREACHED] = true
  for _, worker in ipairs(outlook.workers) do
    places[worker.place] = true
    redis.call('PUBLISH', read_field(key('lease', worker.lease), 'queue'), 'heartbeat')
  end
  places[UNREACHED] = nil
  for place in pairs(places) do
    write_with_ttl('HSET', key('place', place, 'work'), YEAR, root, 'remove ' .. (workspace.environment or ''))
    hurry(place, root)
    ttl = outlook.live[place] and ttl or YEAR
  end
  redis.call('SET', key('deleted', root), now, 'EX', math.max(ttl, redis.call('TTL', key('deleted', root))))
  redis.call('DEL', key('workspace', root))
  redis.call('ZREM', key('workspaces'), root)
  redis.call('ZREM', key('unlocated'), root)
  local names = {}
  for place in pairs(places) do
    table.insert(names, place)
  end
  return names
end

if has_older_worker() then
  return 'older'
end
if only_if_known == '1' and not is_known then
  return {0, 0, {}}
end
add_member(session)
remove_results()
local hinted_place = read_field(key('session', root), 'place')
local is_worth_waiting = close_session(session, id)
local places = session == root and remove_files(hinted_place) or {}
return {is_worth_waiting, is_known and 1 or 0, places}
