-- Migrates the stored data from an earlier format to this one.

local function is_migrated()
  return tonumber(read_field(key('broker'), 'migrated')) == FORMAT
end

-- Return whether a worker of an earlier format is alive. None can join once the data is migrated.
local function has_older_worker()
  if is_migrated() then
    return false
  end
  for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '(' .. now, '+inf')) do
    if tonumber(redis.call('HGET', key('lease', lease), 'format') or FORMAT) < FORMAT then
      return true
    end
  end
  return false
end

-- Format 1 recorded which sessions may have a workspace, but not where it is. Each such session now waits
-- until a worker reports its workspace, or until all earlier workers of its profile have reported without it.
-- `earlier_workers` maps each profile to the names of those workers.
local function migrate(earlier_workers)
  if is_migrated() then
    return
  end
  redis.call('COPY', key('workspaces'), key('unlocated'))
  for profile, names in pairs(earlier_workers) do
    for _, name in ipairs(names) do
      write_with_ttl('HSET', key('unreported', profile), YEAR, name, 1)
    end
  end
  redis.call('HSET', key('broker'), 'format', FORMAT, 'migrated', FORMAT)
end
