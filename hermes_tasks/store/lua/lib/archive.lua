-- What is kept of a finished call, in the string call:<id>:result. store/archive.py reads it.
--
--   <cursor> <outline>              the `finished` event's cursor, and as JSON the little that is never dropped
--   <ms>[-<sequence>] <kind> <data>   any number of events, each with its time since the one before
--   (an empty line)
--   <the packed result and output>
--
-- An event of output has the kind 1 or 2, and for its data only `<length>[@<start>]` in the packed output.
-- Events that are still in the call's stream come before these.

local LARGEST_FOLDED = 2 * 1024 * 1024
local STREAM_NUMBERS = {stdout = 1, stderr = 2}

-- `later` has the kind and data of each event that never reached the stream. With `folds`, the stream's own events
-- are taken in too, and keep their cursors. Gives the first line and the events' lines.
local function archive_events(stream, folds, later, outline)
  local lines, ends, written_time, time, sequence = {}, {}, 0, 0, 0

  local function add(kind, data)
    if STREAM_NUMBERS[kind] then
      local start, length = string.match(data, '^(%d+) (%d+)')
      data = tonumber(start) == (ends[kind] or 0) and length or length .. '@' .. start
      ends[kind], kind = start + length, STREAM_NUMBERS[kind]
    end
    table.insert(lines, (time - written_time) .. (sequence > 0 and '-' .. sequence or '') .. ' ' .. kind .. ' ' .. data .. '\n')
    written_time = time
  end

  local function draw_cursor()
    time, sequence = math.max(now, time), now > time and 0 or sequence + 1
  end

  for _, entry in ipairs(folds and redis.call('XRANGE', stream, '-', '+')
    or redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)) do
    local milliseconds, number = string.match(entry[1], '^(%d+)%-(%d+)$')
    time, sequence = tonumber(milliseconds), tonumber(number)
    if folds then
      add(entry[2][2], entry[2][4])
    end
  end
  for _, event in ipairs(later) do
    draw_cursor()
    add(unpack(event))
  end
  draw_cursor()
  return time .. '-' .. sequence .. ' ' .. outline .. '\n', table.concat(lines)
end
