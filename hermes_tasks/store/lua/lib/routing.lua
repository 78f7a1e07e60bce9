-- Creates a call's record, and puts its Celery message in the right queue.
--
-- These fields of a queued call's record say where its message is:
--
--   queue   The queue that it was pushed to. It is empty if no worker can take the call now, and is missing
--           until the call is admitted.
--   sent    When it was pushed.
--   parked  Since when no worker has been able to take the call.
---@uses epoch, limits, ownership

-- Push a message of Celery's protocol 2, in kombu's envelope. The task has no arguments, since its id is the
-- call's. A script pushes it so that a call's record and its message are stored atomically.
local function push_task(queue, task, id, label, profile)
  write_with_ttl('LPUSH', queue, UNFINISHED_TTL, cjson.encode({
    ['body'] = 'W1tdLCB7fSwge31d', -- [[], {}, {}] in base64
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    ['headers'] = {
      lang = 'py', task = task, id = id, root_id = id, retries = 0, ignore_result = true,
      argsrepr = '()', kwargsrepr = label, sent = now, profile = profile, format = FORMAT,
    },
    ['properties'] = {
      correlation_id = id, reply_to = '', delivery_mode = 2, priority = 0, body_encoding = 'base64',
      delivery_tag = id .. '.' .. next_token(), delivery_info = {exchange = '', routing_key = queue},
    },
  }))
end

-- Return the queue for a call. If no worker can take it now, return nil and the place of its files, if known.
local function choose_queue(call)
  local choice = choose_worker(call.session, call.profile)
  if choice.lease then
    return read_field(key('lease', choice.lease), 'queue')
  end
  if choice.backend then
    return namespace .. '.' .. call.profile .. '.' .. choice.backend
  end
  if choice.is_delayed then
    call.parked = nil -- the files are not out of reach, so this wait must not count towards that timeout
  end
  return nil, choice.place
end

-- Return the fields that routing needs, or false if the call is not queued.
local function read_queued_call(id)
  local call = read_fields(key('call', id),
    'state', 'epoch', 'session', 'profile', 'task', 'label', 'queue', 'created', 'sent', 'deadline', 'parked',
    'resumed')
  return call.state == 'queued' and call
end

-- Return the time at which the profile's `queue_timeout` ends the call if it has not started.
local function queue_deadline(call)
  local timeout = read_limits(call.profile).queue_timeout or UNFINISHED_TTL
  return (call.resumed or call.created or now) + math.ceil(timeout * 1000)
end

-- Have a sweep check a queued call again.
local function schedule_check(id, call)
  local delay = TIMINGS_MS.recheck_interval
  -- Many calls may be waiting for a slot, so those that have waited longer are checked less often.
  if not call.queue then
    delay = math.min(math.max(now - call.created, delay), TIMINGS_MS.max_recheck_interval)
  end
  local due = math.min(now + delay, tonumber(call.deadline) or math.huge, queue_deadline(call))
  write_with_ttl('ZADD', key('queued'), UNFINISHED_TTL, due, id)
end

-- Return whether a call's message must be pushed again, now that `queue` has been chosen for it.
local function needs_new_message(call, queue)
  if queue ~= call.queue then
    return true
  end
  if now - call.sent < TIMINGS_MS.resend_after then
    return false
  end
  -- A queue is first in, first out, so the message has left it if the oldest message there is newer.
  local oldest = redis.call('LINDEX', call.queue, -1)
  local _, oldest_sent = pcall(function() return cjson.decode(oldest).headers.sent end)
  return not oldest or (tonumber(oldest_sent) or 0) > tonumber(call.sent)
end

-- Push an admitted call's message, or park the call if no worker can take it now.
local function dispatch(id, call)
  call.queue = ''
  schedule_check(id, call)
  local succeeded, queue = skip_newer_format(choose_queue, call)
  if succeeded and queue then
    push_task(queue, call.task, id, call.label, call.profile)
    redis.call('HSET', key('call', id), 'queue', queue, 'sent', now, 'parked', '')
  else
    redis.call('HSET', key('call', id), 'queue', '', 'parked', tonumber(call.parked) or now)
  end
end

-- Write a new call's record, with the further fields in `...`. The field `session` is the root's key. The
-- calling session's key is `member`, and its name is `name`.
local function create_call(id, call, ...)
  write_with_ttl('HSET', key('call', id), UNFINISHED_TTL, 'format', FORMAT, 'state', 'queued', 'created', now,
    'epoch', current_epoch(), 'session', call.session, 'profile', call.profile, 'task', call.task,
    'label', call.label, ...)
end
