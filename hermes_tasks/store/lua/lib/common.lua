-- The clock, and helpers to read records, write keys and notify clients. Every script includes this file.
--
-- store/scripts.py defines three more names ahead of all files:
--   FORMAT      The version of the stored data that this code reads and writes.
--   IS_FULL     True if Redis is past its `maxmemory`.
--   TIMINGS_MS  The values of common/timings.py, in milliseconds.

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Return Redis's time in microseconds, as a string. It serves as a fencing token, an epoch or a position in
-- a line, because it is larger than in any earlier script, even after Redis has lost its data.
local function next_token()
  return clock[1] .. string.format('%06d', clock[2])
end

-- Return the named fields of a hash as a table, in which a missing field is false. Read records through this
-- function, so that a record of a newer format stops the script instead of being misread.
local function read_fields(record_key, ...)
  local names, values, record = {...}, redis.call('HMGET', record_key, 'format', ...), {}
  if values[1] and tonumber(values[1]) > FORMAT then
    error({err = 'NEWER ' .. record_key .. ' ' .. values[1]})
  end
  for index, name in ipairs(names) do
    record[name] = values[index + 1]
  end
  return record
end

local function read_field(record_key, name)
  return read_fields(record_key, name)[name]
end

-- Call this wherever new work comes in. Work that has been accepted may take Redis past its `maxmemory`.
local function refuse_if_full()
  if IS_FULL then
    error({err = 'OOM it is full'})
  end
end

-- Run a write command on a key, set the key's expiry in seconds, and return the command's reply.
local function write_with_ttl(command, target_key, ttl, ...)
  local reply = redis.call(command, target_key, ...)
  redis.call('EXPIRE', target_key, ttl)
  return reply
end

-- Publish a message on every channel in a set, and delete the set. Return whether any client received it.
local function notify(channels_key, message)
  local channels, receivers = redis.call('SMEMBERS', channels_key), 0
  for _, channel in ipairs(channels) do
    receivers = receivers + redis.call('PUBLISH', channel, message)
  end
  if #channels > 0 then
    redis.call('DEL', channels_key)
  end
  return receivers > 0
end

-- Append an event to a stream, and notify the clients that watch the stream.
local function emit_event(stream, ttl, kind, data)
  write_with_ttl('XADD', stream, ttl, '*', 'type', kind, 'data', data)
  notify(stream .. ':watchers', stream)
end
