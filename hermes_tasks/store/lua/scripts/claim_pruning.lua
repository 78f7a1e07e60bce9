-- Let a worker prune its snapshot store, if that is due and no other live worker is doing it.
---@uses epoch, placement
---@param store_id string
---@param lease string
---@param retentions {profile, seconds}[]  For each of the worker's profiles: "<workspaces> <snapshots>".
---@return 1 if the worker should start, or else nil.

local record_key = key('pruning', store_id)
local pruning = read_fields(record_key, 'holder', 'due', 'epoch', 'seat')
local seat = read_field(key('lease', lease), 'seat')

-- The worker that prunes may not serve every profile that has sessions in the store.
for _, retention in ipairs(retentions) do
  local field = 'retention:' .. retention.profile
  if redis.call('HGET', record_key, field) ~= retention.seconds then
    write_with_ttl('HSET', record_key, SESSION_TTL, field, retention.seconds)
  end
end

local function is_due()
  if pruning.epoch ~= current_epoch() then -- Redis may have lost sessions
    return true
  end
  -- The worker that pruned last has the manifests in its cache, so it gets a head start.
  local head_start = (pruning.seat or seat) == seat and 0 or TIMINGS_MS.pruning_interval / 4
  return now >= (pruning.due or 0) + head_start
end

local is_held = pruning.holder and pruning.holder ~= lease and is_live(pruning.holder)
if not seat or is_held or not is_due() then
  return nil
end
write_with_ttl('HSET', record_key, SESSION_TTL, 'format', FORMAT, 'holder', lease, 'seat', seat,
  'epoch', current_epoch(), 'due', now)
redis.call('HSETNX', record_key, 'completed', now)
return 1
