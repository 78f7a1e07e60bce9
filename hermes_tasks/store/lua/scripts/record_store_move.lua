-- Record that what one snapshot store had of a session is now in another.
---@param root string
---@param old_store string
---@param new_store string
---@return Nothing.

for field, store in pairs(read_fields(key('workspace', root), 'store', 'snapshots')) do
  if store == old_store then
    redis.call('HSET', key('workspace', root), field, new_store)
  end
end
