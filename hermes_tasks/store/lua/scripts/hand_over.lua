-- Orphan calls of a worker that is stopping, so that another worker takes them over. This is safe to repeat.
---@uses reaper
---@param lease string
---@param offers {id, last_nested}[]  `last_nested` is for `orphan_call`.
---@return The ids of those that are no longer running under this lease. The others are not recoverable.

local moved = {}
for _, offer in ipairs(offers) do
  local call = read_running_call(offer.id)
  if not call or call.lease ~= lease or orphan_call(offer.id, call, tonumber(offer.last_nested)) then
    table.insert(moved, offer.id)
  end
end
local steady_since = reap_dead_workers()
for _, id in ipairs(moved) do
  check_call(id, steady_since)
end
admit_pending()
return moved
