-- An epoch is a stretch of the broker's history in which no write can have been lost. A call may start only in the
-- epoch that it was stored in: after that, its claim may be among what was lost.

local known_epoch

local function read_info(section, name)
  local text = redis.pcall('INFO', section)
  if type(text) ~= 'string' then
    local is_known, is_allowed = pcall(redis.acl_check_cmd, 'INFO')
    if is_known and not is_allowed then
      error({err = 'NOPERM its user must be allowed the command INFO, which is how a failover is noticed'})
    end
    error({err = 'UNSUITABLE it does not let scripts call INFO, which is how a failover is noticed'})
  end
  return string.match(text, '\n' .. name .. ':(%w+)')
    or error({err = 'UNSUITABLE its INFO lacks ' .. name .. ', which is needed to notice a failover'})
end

-- The replication id has changed, as it does at a restart, a promotion, and when a first replica attaches.
local function history_is_whole(seen, run_id)
  local was_promoted = string.find(read_info('replication', 'master_replid2'), '[^0]')
  -- Where there were replicas, a server that has just started may be one of them.
  local replayed_own_log = seen.replicated == '0' and read_info('persistence', 'aof_enabled') == '1'
  return seen.epoch and not was_promoted and (run_id == seen.run_id or replayed_own_log)
end

local function epoch()
  if not known_epoch then
    local seen = read_fields(key('broker'), 'epoch', 'replid', 'run_id', 'replicated')
    local replid = read_info('replication', 'master_replid')
    known_epoch = seen.epoch
    if replid ~= seen.replid then
      local run_id = read_info('server', 'run_id')
      known_epoch = history_is_whole(seen, run_id) and seen.epoch or next_token()
      write_with_ttl('HSET', key('broker'), SESSION_TTL, 'format', FORMAT, 'epoch', known_epoch, 'replid', replid,
        'run_id', run_id, 'replicated', read_info('replication', 'repl_backlog_active'))
      if run_id ~= seen.run_id then -- however briefly, it was away
        redis.call('DEL', key('pulse'))
      end
    end
  end
  return known_epoch
end
