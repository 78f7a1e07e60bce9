-- The work that Redis leaves for the workers at a place, since it cannot reach the files itself.
---@uses ownership

-- Ask the workers at a place to 'measure' or 'remove' a workspace, unless they already have work for it.
local function request_work(place, root, work)
  write_with_ttl('HSETNX', key('place', place, 'work'), YEAR, root, work)
end

-- Keep calls waiting for a place for as long as its workers make progress with measuring.
local function await_measuring(place)
  redis.call('SET', key('awaited', 'measuring', place), 1, 'PX', TIMINGS_MS.workspace_report_timeout)
end

-- Return whether a workspace is past its retention and has no environment.
local function is_overdue(root)
  local has_ended = (read_retention_end(root) or math.huge) <= now
  return has_ended and not read_field(key('session', root), 'environment')
end
