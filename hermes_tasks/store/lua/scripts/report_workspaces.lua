-- Record a batch of the workspaces that a worker has found at a place. The retention of an unknown workspace
-- starts now, so that none is removed as long unused just because Redis has lost its data.
---@uses workspaces
---@param place string
---@param reporter_json string  A `PlaceReporter`.
---@param roots string[]  The workspaces' names.
---@return The names of those that are past their retention.

local reporter = cjson.decode(reporter_json)
local was_listed = is_listed(place)
local earlier_place = read_field(key('place', place), 'replaces')

-- Move what is recorded under an earlier id of this place to its current id. A host can be renamed, and in
-- format 1 Podman's id changed with each request.
local function adopt_earlier_place(root, workspace)
  local session = read_fields(key('session', root), 'place', 'destination', 'borrowed')
  local is_same_daemon = reporter.backend == 'docker' and session.destination == reporter.destination
  if is_same_daemon and session.borrowed == '' then
    redis.call('HSET', key('session', root), 'place', place)
  end
  if earlier_place and workspace.copies[earlier_place] then
    workspace.copies[place], workspace.copies[earlier_place] = workspace.copies[earlier_place], nil
    write_workspace(root, workspace.copies)
    if workspace.last == earlier_place .. ' ' then
      redis.call('HSET', key('workspace', root), 'last', place .. ' ')
    end
  end
end

-- Add this place's copy to a workspace's record, unless it is there already.
local function record_copy(root)
  local workspace = read_workspace(root)
  if not workspace.copies[place] then
    adopt_earlier_place(root, workspace)
  end
  if workspace.copies[place] then
    return
  end
  local has_other_copies = next(workspace.copies)
  workspace.copies[place] = {destination = reporter.destination, worker = reporter.worker}
  write_workspace(root, workspace.copies)
  if has_other_copies then
    redis.call('HSET', key('workspace', root), 'diverged', 1)
  end
  -- Measuring shows which copy is the newest. At a place that was never listed, and so was never asked to
  -- remove anything, it also shows whether the files are from before the session was deleted.
  if has_other_copies or (not was_listed and redis.call('EXISTS', key('deleted', root)) == 1) then
    local last_used_place = string.match(workspace.last or '', '^%S+')
    for copy_place, copy in pairs(workspace.copies) do
      if not copy.time or copy_place == last_used_place then
        request_work(copy_place, root, 'measure')
        await_measuring(copy_place)
      end
    end
  end
  if read_field(key('session', root), 'place') ~= place or has_other_copies then
    request_owner_recheck(root)
  end
end

local overdue = {}

-- The workspace of an environment in a warm pool belongs to no session yet, and is not recorded.
-- `spare` is the stored name for such an environment.
local function check_workspace(root)
  local is_to_be_removed = string.find(redis.call('HGET', key('place', place, 'work'), root) or '', '^remove')
  if is_overdue(root) then
    table.insert(overdue, root)
  elseif not is_to_be_removed and redis.call('EXISTS', key('spare', root)) == 0 then
    if not read_retention_end(root) then
      retain_workspace(root, reporter.retention_seconds)
    end
    record_copy(root)
  end
end

for _, root in ipairs(roots) do
  skip_newer_format(check_workspace, root)
end
return overdue
