-- Record when a place's copy of a workspace was last modified, and route the calls that waited for that.
---@uses reaper, workspaces
---@param place string
---@param root string
---@param modified number?  In seconds, or 0 if the copy is empty. Without it, the copy counts as old but not
--     empty.
---@return Nothing.

local function record()
  if redis.call('HGET', key('place', place, 'work'), root) ~= 'measure' then
    return
  end
  redis.call('HDEL', key('place', place, 'work'), root)
  await_measuring(place)
  local workspace = read_workspace(root)
  local copy = workspace.copies[place]
  if not copy then
    return
  end
  local deleted_at = not copy.time and tonumber(redis.call('GET', key('deleted', root)))
  copy.time = modified or copy.time or 1
  if deleted_at and copy.time > 1 and copy.time * 1000 < deleted_at then -- left over from a deleted session
    workspace.copies[place] = nil
    request_work(place, root, 'remove')
  end
  write_workspace(root, workspace.copies)
  request_owner_recheck(root)
  for _, id in ipairs(redis.call('SMEMBERS', key('session', root, 'calls'))) do
    skip_newer_format(check_call, id, now)
  end
end

record()
admit_pending()
