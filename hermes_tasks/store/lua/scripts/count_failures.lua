-- Count a profile's top-level calls that failed with each of the given codes, one page of the audit at a
-- time. The audit also has the calls that no worker saw, and counting from it adds no work to a call.
---@param profile string
---@param codes string[]
---@return {1 if there is more to count or else 0, {the total so far for each code}}.

local PAGE_SIZE = 500
local counts_key, audit_key = key('profile', profile, 'failures'), key('audit', profile)

local function parse_entry(names_and_values)
  local entry = {}
  for index = 1, #names_and_values, 2 do
    entry[names_and_values[index]] = names_and_values[index + 1]
  end
  return entry
end

local counts = read_fields(counts_key, 'cursor', unpack(codes))
local page, new_cursor = {}, nil
if counts.cursor then
  page = redis.call('XRANGE', audit_key, '(' .. counts.cursor, '+', 'COUNT', PAGE_SIZE)
else -- the first count starts at the audit's end, so that old failures set off no alert
  local last = redis.call('XREVRANGE', audit_key, '+', '-', 'COUNT', 1)[1]
  new_cursor = last and last[1] or '0-0'
end
for _, stored in ipairs(page) do
  local entry = parse_entry(stored[2])
  local code = entry.code
  if code == 'timeout' and entry.worker == '' then
    code = 'queue_timeout'
  end
  local is_nested = string.find(entry.id, '.', 1, true)
  if counts[code] ~= nil and not is_nested then -- a code that is wanted but has no count yet is false
    counts[code] = redis.call('HINCRBY', counts_key, code, 1)
  end
  new_cursor = stored[1]
end
if new_cursor then
  write_with_ttl('HSET', counts_key, SESSION_TTL, 'format', FORMAT, 'cursor', new_cursor)
end

local totals = {}
for index, code in ipairs(codes) do
  totals[index] = tonumber(counts[code]) or 0
end
return {#page == PAGE_SIZE and 1 or 0, totals}
