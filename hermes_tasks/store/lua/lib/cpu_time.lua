-- Adds CPU time to a root's usage.
---@uses summaries

local function add_cpu_time(root, milliseconds)
  if has_summary(root) then
    redis.call('HINCRBY', key('summary', root), 'cpu_ms', string.format('%d', milliseconds))
  end
end

-- Record the total CPU time that an environment's guest has reported. Only what exceeds the last total is
-- added, so a report may be repeated, by any worker. The guest is not trusted, so the total is cut to what
-- the environment's cores could have done in its lifetime.
local function record_environment_cpu(id, total_ms)
  local stored = read_fields(key('environment', id), 'facts', 'created', 'cpu_ms')
  local counted_ms = tonumber(stored.cpu_ms) or 0
  if not stored.facts or total_ms <= counted_ms then
    return
  end
  local START_MS = 1000 -- a guest from a warm pool is older than its record
  local spec = cjson.decode(stored.facts)
  local possible_ms = math.min(total_ms, math.floor((now - stored.created + START_MS) * spec.max_cores))
  -- An environment that is older than the summary belongs to a deleted session of the same name.
  local session_created = tonumber(read_field(key('summary', spec.session), 'created')) or math.huge
  if possible_ms > counted_ms and tonumber(stored.created) >= math.floor(session_created / 1000) then
    local gained_ms = string.format('%d', possible_ms - counted_ms)
    redis.call('HINCRBY', key('environment', id), 'cpu_ms', gained_ms)
    redis.call('HINCRBY', key('summary', spec.session), 'cpu_ms', gained_ms)
  end
end
