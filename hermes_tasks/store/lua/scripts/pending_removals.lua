-- Count the places that have not yet removed a deleted session's files.
---@uses placement
---@param root string
---@param profile string
---@param places string[]  The places that were asked to.
---@return {how many of them have a live worker, how many have none}.

local fleet, reachable, unreachable = read_fleet_view(profile), 0, 0
for _, place in ipairs(places) do
  if redis.call('HEXISTS', key('place', place, 'work'), root) == 1 then
    if fleet.live_places[place] then
      reachable = reachable + 1
    else
      unreachable = unreachable + 1
    end
  end
end
return {reachable, unreachable}
