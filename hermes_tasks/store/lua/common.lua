-- Stands before every script. ARGV[1] is the namespace, and every key below starts with `<namespace>:`.
--
--   call:<id>                hash    a call's record; `state` goes queued, running, done, and never back
--   call:<id>:events         stream  what happened; the last entry holds the result
--   <stream>:watchers        set     channels of clients to ring once, at the stream's next entry
--   call:<id>:waiters        set     channels of clients to ring once, with the result
--   queued                   zset    calls not yet claimed, by when each is to be looked at again
--   recent                   list    the newest calls, capped
--   key:<digest>             string  the call that an idempotency key stands for
--   session:<key>            hash    its scope and its parent; a root has the overrides, the owner (a lease),
--                                    the current environment, and the place of its workspace
--   session:<key>:children   set     the sessions that it has delegated to
--   session:<key>:calls      set     a root's unfinished calls, and its descendants'
--   session:<key>:events     stream  its background processes' events, capped
--   lock:<key>               string  held while a root's environment is made or ended
--   environment:<id>         hash    where it is, what it was made with, and which lease holds it
--   environments             zset    all of them, by when a sweep is to look at each
--   workspaces               zset    persistent workspaces, by when their retention ends
--   scan:<place>             string  there while a place need not be searched for leftovers again
--   leases                   zset    every worker's lease, by when it lapses
--   lease:<id>               hash    the worker's name, queue, profiles and offers
--   lease:<id>:calls         set     the calls that it is running
--   serving:<profile>        hash    lease -> "<backend> <destination> <place>"
--   offers                   hash    profile -> its tools and toolsets
--   pulse                    hash    when anyone last looked for dead workers, and since when without a gap
--
-- Celery's queues are the lists `<namespace>.<profile>.<backend>` and `<namespace>.worker.<name>.<instance>`.
-- A worker's queue names its channel too. Times are milliseconds on Redis's clock.

local FORMAT = 1
local LEASE_MS = 5000
local UNFINISHED_TTL, RESULT_TTL, SESSION_TTL = 24 * 3600, 3600, 30 * 24 * 3600

local namespace = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function key(...)
  return namespace .. ':' .. table.concat({...}, ':')
end

-- Microseconds: larger than any drawn before, even after a wipe.
local function draw_fence()
  return clock[1] .. string.format('%06d', clock[2])
end

local function fields(name, ...)
  local names, record = {...}, {}
  for index, value in ipairs(redis.call('HMGET', name, ...)) do
    record[names[index]] = value
  end
  return record
end

local function keep(command, name, ttl, ...)
  local reply = redis.call(command, name, ...)
  redis.call('EXPIRE', name, ttl)
  return reply
end

local function ring(listeners, message)
  local channels = redis.call('SMEMBERS', listeners)
  for _, channel in ipairs(channels) do
    redis.call('PUBLISH', channel, message)
  end
  if #channels > 0 then
    redis.call('DEL', listeners)
  end
end

local function emit(stream, ttl, kind, data)
  keep('XADD', stream, ttl, '*', 'type', kind, 'data', data)
  ring(stream .. ':watchers', stream)
end

local function finish(id, status, kind, data)
  local record, stream = key('call', id), key('call', id, 'events')
  local call = fields(record, 'session', 'lease', 'idempotency', 'operation')
  keep('HSET', record, RESULT_TTL, 'state', 'done', 'status', status, 'finished', now)
  redis.call('HDEL', record, 'arguments')
  emit(stream, RESULT_TTL, kind, data)
  -- A small result rides along, which saves its waiter a round trip.
  ring(record .. ':waiters', (kind == 'finished' and #data <= 65536) and record .. ' ' .. data or record)
  redis.call('SREM', key('session', call.session, 'calls'), id)
  if call.lease then
    redis.call('SREM', key('lease', call.lease, 'calls'), id)
  else
    redis.call('ZREM', key('queued'), id)
  end
  if call.idempotency then
    redis.call('EXPIRE', call.idempotency, RESULT_TTL)
  end
  if call.operation == 'close' then
    redis.call('DEL', key('session', call.session))
  end
end

-- Ends a call with no word from its worker. The client turns the reason into a result.
local function end_call(id, status, reason)
  local worker = redis.call('HGET', key('call', id), 'worker')
  finish(id, status, 'ended', cjson.encode({reason = reason, worker = worker or cjson.null}))
end

-- A queued call ends here, which proves that it never ran. A running one is its worker's to stop.
local function cancel(id, reason)
  local call = fields(key('call', id), 'state', 'lease')
  if call.state == 'queued' then
    end_call(id, reason == 'deadline' and 'timeout' or 'cancelled', reason)
  elseif call.state == 'running' and redis.call('HSETNX', key('call', id), 'cancel', reason) == 1 then
    local channel = redis.call('HGET', key('lease', call.lease), 'queue')
    if channel then
      redis.call('PUBLISH', channel, id .. ' ' .. reason)
    end
  end
  return call.state
end
