-- Take or renew the right to work on a copy that has no environment. It keeps other workers off the copy, and
-- sweeps off the temporary guest. It does not keep a session from starting an environment there.
---@uses heads
---@param place string
---@param root string
---@param guest_id string
---@param is_renewal boolean  A claim that has lapsed is not renewed.
---@return The session's writer, or "" if it has none. The reply is nil if the worker does not have the claim.

local claim_key = key('place', place, 'claim', root)

-- This also finds a retired environment, at which no other record points.
local function has_environment()
  for _, id in ipairs(redis.call('ZRANGE', key('environments'), 0, -1)) do
    local spec = redis.call('HGET', key('environment', id), 'facts') or ''
    if string.find(spec, root, 1, true) and cjson.decode(spec).place == place then
      return true
    end
  end
  return false
end

local holder = redis.call('GET', claim_key)
if holder ~= guest_id and (holder or is_renewal or has_environment()) then
  return false
end
redis.call('SET', claim_key, guest_id, 'PX', TIMINGS_MS.lock)
redis.call('SET', key('spare', guest_id), 1, 'PX', TIMINGS_MS.abandoned_after)
return read_head(root).writer or ''
