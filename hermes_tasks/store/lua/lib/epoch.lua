-- Detects that Redis may have lost writes, as after a failover or a restart.
--
-- An epoch is a stretch of the broker's history in which no write can have been lost. A call may start only
-- in the epoch in which it was stored. In a later epoch its claim may be among the lost writes, so starting
-- it could run it twice.

local cached_epoch

-- Return one value of Redis's INFO. Fail if the server withholds it.
local function read_info(section, name)
  local text = redis.pcall('INFO', section)
  if type(text) ~= 'string' then
    local could_check, is_allowed = pcall(redis.acl_check_cmd, 'INFO')
    if could_check and not is_allowed then
      error({err = 'NOPERM its user must be allowed the command INFO, which is how a failover is noticed'})
    end
    error({err = 'UNSUITABLE it does not let scripts call INFO, which is how a failover is noticed'})
  end
  return string.match(text, '\n' .. name .. ':(%w+)')
    or error({err = 'UNSUITABLE its INFO lacks ' .. name .. ', which is needed to notice a failover'})
end

-- Return whether the server still has every write, though its replication id has changed. The id changes at
-- a restart, at a promotion, and when the first replica attaches. `last_seen` is the record `broker`.
local function has_all_writes(last_seen, run_id)
  local was_promoted = string.find(read_info('replication', 'master_replid2'), '[^0]')
  -- If there were replicas, a server that has just started may be one of them, with an incomplete log.
  local replayed_own_log = last_seen.replicated == '0' and read_info('persistence', 'aof_enabled') == '1'
  return last_seen.epoch and not was_promoted and (run_id == last_seen.run_id or replayed_own_log)
end

-- Return the current epoch. Start a new one if writes may have been lost.
local function current_epoch()
  if not cached_epoch then
    local last_seen = read_fields(key('broker'), 'epoch', 'replid', 'run_id', 'replicated')
    local replication_id = read_info('replication', 'master_replid')
    cached_epoch = last_seen.epoch
    if replication_id ~= last_seen.replid then
      local run_id = read_info('server', 'run_id')
      if not has_all_writes(last_seen, run_id) then
        cached_epoch = next_token()
      end
      write_with_ttl('HSET', key('broker'), SESSION_TTL, 'format', FORMAT, 'epoch', cached_epoch,
        'replid', replication_id, 'run_id', run_id,
        'replicated', read_info('replication', 'repl_backlog_active'))
      if run_id ~= last_seen.run_id then -- Redis was down, so lib/reaper.lua must give workers time to return
        redis.call('DEL', key('pulse')) -- it holds the time of the last check for dead workers
      end
    end
  end
  return cached_epoch
end
