-- Read what Redis knows of a session's head.
---@uses placement
---@param root string
---@return A `HeadState` as JSON.

local head, workspace = read_head(root), read_workspace(root)

-- Before the first save, the live copy is the one that the session would use.
local function find_newest_place()
  local newest_place, newest_time, count = '', -1, 0
  for place, copy in pairs(workspace.copies) do
    count = count + 1
    if (copy.time or math.huge) > newest_time then
      newest_place, newest_time = place, copy.time or math.huge
    end
  end
  return (count == 1 or newest_time < math.huge) and newest_place or nil
end

local function to_seconds(ms)
  return tonumber(ms) and ms / 1000
end

-- Generations stay strings, since the encoder would round numbers of their size.
return cjson.encode({
  now = now / 1000,
  exists = redis.call('EXISTS', key('workspace', root)) == 1,
  profile = workspace.profile or nil,
  name = workspace.name or nil,
  is_borrowed = string.find(workspace.last or '', ' %S') ~= nil,
  has_environment = read_field(key('session', root), 'environment') ~= false
    or redis.call('EXISTS', key('environment', head.writer or '')) == 1,
  store = head.store or nil,
  snapshots_store = head.snapshots or nil,
  head = head.head or nil,
  generation = head.generation or nil,
  writer = head.writer or nil,
  live = head.live or find_newest_place(),
  is_known = head.live ~= false,
  is_portable = head.portable ~= false,
  has_saved_files = head.portable == 'files',
  is_emptied = head.used ~= false and read_field(key('workspace', root), 'emptied') == head.used,
  saved_at = to_seconds(head.saved),
  used_at = to_seconds(head.used),
  ended_at = to_seconds(head.ended),
  untold_loss_at = to_seconds(head.untold),
  deleted_at = to_seconds(redis.call('GET', key('deleted', root))),
})
