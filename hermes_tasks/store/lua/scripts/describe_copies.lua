-- Describe the copies of workspaces at a place, so that a worker can tell which to save or evict.
---@uses workspaces
---@param place string
---@param store_id string  The worker's snapshot store.
---@param roots string[]
---@return A `CopyState` as JSON for each, except the workspaces of warm environments.

local function is_here(environment_id)
  local spec = environment_id and read_field(key('environment', environment_id), 'facts')
  return spec and cjson.decode(spec).place == place
end

local function classify(root, workspace, head, session)
  if string.find(redis.call('HGET', key('place', place, 'work'), root) or '', '^remove') then
    return 'deleted'
  elseif string.find(workspace.last or '', '^' .. place .. ' %S') and workspace.copies[place]
    or (session.place == place and (session.borrowed or '') ~= '' and session.borrowed ~= 'nothing') then
    return is_overdue(root) and 'overdue' or 'borrowed'
  elseif is_here(session.environment) or is_here(head.writer) then
    return 'in_use'
  elseif not workspace.copies[place] then
    return 'unrecorded'
  elseif is_overdue(root) then
    return 'overdue'
  elseif head.live and head.live ~= place then
    return 'stale'
  end
  return head.portable and head.store == store_id and not head.used and 'saved' or 'unsaved'
end

local found = {}

local function describe(root)
  local workspace, head = read_workspace(root), read_head(root)
  local session = read_fields(key('session', root), 'environment', 'profile', 'name', 'place', 'borrowed')
  local started = (workspace.copies[place] or {}).time or 0
  local last_used = math.max(started * 1000, head.saved or 0, head.used or 0, head.ended or 0)
  table.insert(found, cjson.encode({
    root = root,
    kind = classify(root, workspace, head, session),
    writer = head.writer or '',
    profile = session.profile or workspace.profile or nil,
    name = session.name or workspace.name or nil,
    idle_seconds = math.max(0, now - last_used) / 1000,
    has_calls = redis.call('EXISTS', key('session', root, 'calls')) == 1,
  }))
end

for _, root in ipairs(roots) do
  if redis.call('EXISTS', key('spare', root)) == 0 then
    skip_newer_format(describe, root)
  end
end
return found
