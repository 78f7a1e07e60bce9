-- Decide whether a worker may replace a guest that runs other code. Of two versions whose workers are alive
-- together, only one may replace the other.
---@uses placement
---@param lease string
---@param code_digest string  Of the guest's code.
---@return 1 or 0.

-- Return when a worker with this guest code first joined the fleet, and when one last did.
local function read_join_times(digest)
  local first, last = unpack(redis.call('HMGET', key('guest_code'), 'first:' .. digest, 'last:' .. digest))
  return tonumber(first or 0), tonumber(last or 0)
end

local own_digest = read_field(key('lease', lease), 'guest_code')
if not own_digest then
  return 0
end
local own_first, own_last = read_join_times(own_digest)
local guest_first, guest_last = read_join_times(code_digest)
if own_first > guest_first then
  return 1
end
-- This worker's code is the older. It wins only in a rollback: it was started again, and the newer has gone.
for _, other_lease in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
  if is_live(other_lease) and redis.call('HGET', key('lease', other_lease), 'guest_code') == code_digest then
    return 0
  end
end
return own_last >= guest_last and 1 or 0
