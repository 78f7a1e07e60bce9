-- Counts a profile's top-level calls that ended with each of the given codes. They are taken from the audit, which has
-- those that no worker saw too, and so the counting costs a call nothing.
--
--   profile:<name>:failures  hash    code -> its count, and `cursor`: how far into the audit that goes
--
-- Gives whether there is more to count, and then the counts.
local profile, codes = ARGV[2], {unpack(ARGV, 3)}
local record, audit = key('profile', profile, 'failures'), key('audit', profile)
local PAGE = 500

local counts = read_fields(record, 'cursor', unpack(codes))
local page = counts.cursor and redis.call('XRANGE', audit, '(' .. counts.cursor, '+', 'COUNT', PAGE) or {}
for _, stored in ipairs(page) do
  local entry = {}
  for index = 1, #stored[2], 2 do
    entry[stored[2][index]] = stored[2][index + 1]
  end
  local code = entry.code == 'timeout' and entry.worker == '' and 'queue_timeout' or entry.code
  if counts[code] ~= nil and not string.find(entry.id, '.', 1, true) then
    counts[code] = redis.call('HINCRBY', record, code, 1)
  end
end
-- The first count starts at the audit's end, so that old failures set off no alert.
local last = page[#page] or not counts.cursor and (redis.call('XREVRANGE', audit, '+', '-', 'COUNT', 1)[1] or {'0-0'})
if last then
  write_with_ttl('HSET', record, SESSION_TTL, 'format', FORMAT, 'cursor', last[1])
end

local reply = {#page == PAGE and 1 or 0}
for _, code in ipairs(codes) do
  table.insert(reply, tonumber(counts[code]) or 0)
end
return reply
