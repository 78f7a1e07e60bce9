-- uses: placement
-- Going from an earlier format to this one.

local function is_migrated()
  return tonumber(read_field(key('broker'), 'migrated')) == FORMAT
end

-- Whether a worker of an earlier format is alive. None can join once the broker is migrated.
local function has_older_worker()
  for _, lease in ipairs(is_migrated() and {} or redis.call('ZRANGEBYSCORE', key('leases'), '(' .. now, '+inf')) do
    if tonumber(redis.call('HGET', key('lease', lease), 'format') or FORMAT) < FORMAT then
      return true
    end
  end
  return false
end

-- Format 1 knew which sessions may have a workspace, and not where. Each waits until a worker reports it, or until
-- all the `workers` of its profile have reported without it.
local function migrate(workers)
  if is_migrated() then
    return
  end
  redis.call('COPY', key('workspaces'), key('unlocated'))
  for profile, names in pairs(workers) do
    for _, name in ipairs(names) do
      write_with_ttl('HSET', key('unreported', profile), YEAR, name, 1)
    end
  end
  redis.call('HSET', key('broker'), 'format', FORMAT, 'migrated', FORMAT)
end
