-- Mirror a head that a worker has written to the snapshot store, or has found there.
---@uses ownership
---@param root string
---@param summary_json string  A `HeadSummary`.
---@param writer string  The writer that its generation was issued to.
---@param is_found boolean  If so, it has no writer, and counts only if it is newer than all that Redis knows.
---@return 1 if it is now the head that Redis knows, or else 0.

local summary, head, record_key = cjson.decode(summary_json), read_head(root), key('workspace', root)
local generation = tonumber(summary.generation)

local function is_accepted()
  if generation <= tonumber(redis.call('GET', key('deleted', root)) or 0) * 1000 then
    return false
  elseif not is_found then
    return (head.writer or '') == writer and generation >= tonumber(head.head or 0)
  end
  return generation > tonumber(head.generation or 0)
end

if not is_accepted() then
  return 0
end
if not read_retention_end(root) then
  retain_workspace(root, summary.retention_seconds)
end
write_workspace(root, read_workspace(root).copies, 'store', summary.store, 'head', summary.generation,
  'generation', string.format('%.0f', math.max(generation, head.generation or 0)), 'live', summary.place,
  'saved', math.floor(summary.time * 1000))
if summary.profile then
  redis.call('HSET', record_key, 'profile', summary.profile)
end
if summary.portable then
  redis.call('HSET', record_key, 'portable', summary.portable)
else
  redis.call('HDEL', record_key, 'portable')
end
if is_found and summary.place ~= '' then -- its copy may have changed since
  redis.call('HSET', record_key, 'used', now)
end
if summary.place ~= head.live then
  request_owner_recheck(root)
end
return 1
