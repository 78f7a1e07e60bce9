-- Writes a finished call's archive: the string `call:<id>:result`, which store/archive.py reads.
--
--   <cursor> <outline>
--   <delay>[-<sequence>] <kind> <data>
--   ...
--   (an empty line)
--   <the packed result and output>
--
-- The first line has the cursor of the `finished` event and the result's outline: the few fields, as JSON,
-- that are kept when the output is dropped. One line for each event follows, with the milliseconds since the
-- event before it. An output event has the kind 1 (stdout) or 2 (stderr), and its data is only
-- `<length>[@<start>]`, a range of the packed output. Events that are still in the call's stream come before
-- those in the archive.

-- Return the archive's first line, and its lines of events.
--
-- `last_events` has the kind and data of each event that came with the result. With `includes_stream`, the
-- events in the call's stream go into the archive too, and keep their cursors.
local function archive_events(stream, includes_stream, last_events, outline)
  local OUTPUT_KINDS = {stdout = 1, stderr = 2}
  local lines, output_ends, previous_time = {}, {}, 0
  local time, sequence = 0, 0 -- the two parts of the current cursor

  local function add_line(kind, data)
    if OUTPUT_KINDS[kind] then
      local start, length = string.match(data, '^(%d+) (%d+)')
      data = length
      if tonumber(start) ~= (output_ends[kind] or 0) then
        data = length .. '@' .. start
      end
      output_ends[kind] = start + length
      kind = OUTPUT_KINDS[kind]
    end
    local position = (time - previous_time) .. (sequence > 0 and '-' .. sequence or '')
    table.insert(lines, position .. ' ' .. kind .. ' ' .. data .. '\n')
    previous_time = time
  end

  -- Move to the id that XADD would give the next entry.
  local function advance_cursor()
    if now > time then
      time, sequence = now, 0
    else
      sequence = sequence + 1
    end
  end

  local entries
  if includes_stream then
    entries = redis.call('XRANGE', stream, '-', '+')
  else -- only the last entry's cursor is needed
    entries = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)
  end
  for _, entry in ipairs(entries) do
    local milliseconds, number = string.match(entry[1], '^(%d+)%-(%d+)$')
    time, sequence = tonumber(milliseconds), tonumber(number)
    if includes_stream then
      local kind, data = entry[2][2], entry[2][4]
      add_line(kind, data)
    end
  end
  for _, event in ipairs(last_events) do
    advance_cursor()
    add_line(event.kind, event.data)
  end
  advance_cursor()
  return time .. '-' .. sequence .. ' ' .. outline .. '\n', table.concat(lines)
end
