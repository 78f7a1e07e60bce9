-- List the calls that a withdrawn worker can hand over now. A session's calls move together, since they
-- share one connection to the guest. So all of them must be recoverable, and reached by another worker.
---@uses recovery
---@param lease string
---@return {{call id, ...}, ...}: the calls of each such session.

local function has_successor(call)
  local spec = call.environment and read_field(key('environment', call.environment), 'facts')
  for _, worker in ipairs(spec and list_live_workers(call.profile) or {}) do
    if worker.place == cjson.decode(spec).place then
      return true
    end
  end
  return false
end

local function list_movable()
  local ids_by_root, is_bound, found = {}, {}, {}
  for _, id in ipairs(redis.call('SMEMBERS', key('lease', lease, 'calls'))) do
    local call = read_running_call(id)
    if call then
      ids_by_root[call.session] = ids_by_root[call.session] or {}
      table.insert(ids_by_root[call.session], id)
      if call.cancel or read_reattach_ms(call) == 0 or not has_successor(call) then
        is_bound[call.session] = true
      end
    end
  end
  for root, ids in pairs(ids_by_root) do
    if not is_bound[root] then
      table.insert(found, ids)
    end
  end
  return found
end

local reply = read_field(key('lease', lease), 'withdrawn') and list_movable() or {}
admit_pending()
return reply
