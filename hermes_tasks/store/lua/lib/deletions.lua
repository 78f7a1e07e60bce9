-- Tells the snapshot stores of deleted sessions.
--
-- Redis cannot know every store that has something of a session, so it keeps one log of deletions. Each store
-- has a cursor in that log, and catches up whenever one of its workers reaches it.

-- Add a root to the log, and return the entry's id. `own_stores` has the ids of the stores that are known to
-- have something of it. With `only_if_found`, a store that has nothing of it does nothing.
local function log_deletion(root, own_stores, only_if_found)
  local MAX_ENTRIES = 100000
  for _, lease in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
    local _, queue = skip_newer_format(read_field, key('lease', lease), 'queue')
    if queue then -- a heartbeat's reply tells the worker of the work, so have it send one now
      redis.call('PUBLISH', queue, 'heartbeat')
    end
  end
  return write_with_ttl('XADD', key('deletions'), YEAR, 'MAXLEN', '~', MAX_ENTRIES, '*', 'root', root,
    'time', now, 'stores', table.concat(own_stores, ' '), 'only_if_found', only_if_found and 1 or '')
end

-- Return the log's entries that a store has not been told of, up to the entry `last`.
local function list_pending_deletions(store, last, count)
  local cursor = read_field(key('snapshot_store', store), 'cursor') or '0-0'
  return redis.call('XRANGE', key('deletions'), '(' .. cursor, last, 'COUNT', count)
end

local function is_behind(store, last)
  return #list_pending_deletions(store, last, 1) > 0
end
