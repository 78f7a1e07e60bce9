-- Read how much of a running call's live output is stored, so that a worker that takes over can continue it.
---@param call_id string
---@return {the characters of stdout, those of stderr}.

local PAGE_SIZE = 100
local lengths, before = {}, '+'
repeat
  local entries = redis.call('XREVRANGE', key('call', call_id, 'events'), before, '-', 'COUNT', PAGE_SIZE)
  for _, entry in ipairs(entries) do
    local kind, data = entry[2][2], entry[2][4]
    if (kind == 'stdout' or kind == 'stderr') and not lengths[kind] then
      local start, length = string.match(data, '^(%d+) (%d+)')
      lengths[kind] = start + length
    end
    before = '(' .. entry[1]
  end
until #entries < PAGE_SIZE or (lengths.stdout and lengths.stderr)
return {lengths.stdout or 0, lengths.stderr or 0}
