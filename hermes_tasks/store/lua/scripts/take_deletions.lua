-- Read the deletions that a snapshot store has not been told of, unless another of its workers is at them.
---@uses deletions
---@param lease string
---@param store string
---@return The log's entries, oldest first.

local BATCH_SIZE = 100
local store_key = key('snapshot_store', store)

-- Doing a deletion twice does no harm, so this only has to save most of the work.
local busy = read_fields(store_key, 'deleter', 'deleter_until')
if busy.deleter and busy.deleter ~= lease and tonumber(busy.deleter_until) > now then
  return {}
end
local entries = list_pending_deletions(store, '+', BATCH_SIZE)
if #entries > 0 then
  write_with_ttl('HSET', store_key, YEAR, 'format', FORMAT, 'deleter', lease,
    'deleter_until', now + TIMINGS_MS.lease)
end
return entries
