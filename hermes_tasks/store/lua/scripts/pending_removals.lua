-- Count the places and the snapshot stores that have not yet removed a deleted session's files.
---@uses deletions, placement
---@param root string
---@param profile string
---@param places string[]  The places that were asked to.
---@param log_entry string?  The deletion's entry in the log that the stores follow.
---@return {how many of them a live worker can reach, how many none can, 1 if the root counts as deleted}.

-- Return a table from the id of each store that matters to whether a live worker can write to it.
local function list_stores(entry)
  local is_reachable = {}
  for store in string.gmatch(entry[6], '%S+') do -- the field `stores`
    is_reachable[store] = false
  end
  for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), now, '+inf')) do
    local worker = read_fields(key('lease', lease), 'store', 'shares_store', 'store_state')
    if worker.store_state == 'down' or worker.store_state == 'full' then
      if worker.shares_store == '1' then
        is_reachable[worker.store] = is_reachable[worker.store] or false
      end
    elseif (worker.store or '') ~= '' then
      is_reachable[worker.store] = true
    end
  end
  return is_reachable
end

local fleet, reachable, unreachable = read_fleet_view(profile), 0, 0

local function count(is_reachable)
  reachable, unreachable = reachable + (is_reachable and 1 or 0), unreachable + (is_reachable and 0 or 1)
end

for _, place in ipairs(places) do
  if redis.call('HEXISTS', key('place', place, 'work'), root) == 1 then
    count(fleet.live_places[place])
  end
end
local entry = log_entry and redis.call('XRANGE', key('deletions'), log_entry, log_entry)[1]
if not entry then
  return {reachable, unreachable, 0}
end
for store, is_reachable in pairs(list_stores(entry[2])) do
  if is_behind(store, log_entry) then
    count(is_reachable)
  end
end
local is_deleted = tonumber(redis.call('GET', key('deleted', root)) or 0) >= tonumber(entry[2][4]) -- `time`
return {reachable, unreachable, is_deleted and 1 or 0}
