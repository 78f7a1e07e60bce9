-- Move a snapshot store's cursor in the log of deletions.
---@uses deletions
---@param store string
---@param last string?  The last entry that the store has been told of, with all before it.
---@param found {root, time}[]  The sessions that only this store knew, and when they were deleted.
---@return Nothing.

local store_key = key('snapshot_store', store)

for _, session in ipairs(found) do
  local deleted_key = key('deleted', session.root)
  if tonumber(redis.call('GET', deleted_key) or 0) < tonumber(session.time) then
    redis.call('SET', deleted_key, session.time, 'EX', math.max(SESSION_TTL, redis.call('TTL', deleted_key)))
  end
end
if last and is_behind(store, last) then
  write_with_ttl('HSET', store_key, YEAR, 'format', FORMAT, 'cursor', last)
end
redis.call('HDEL', store_key, 'deleter', 'deleter_until')
