-- uses: approvals
-- `too_large` stands in for an outcome for which the session has no room.
local id, channel, outcome, too_large = unpack(ARGV, 2)
local record = key('errand', id)

local errand = read_fields(record, 'state', 'taker', 'call', 'session', 'profile')
if errand.state == 'taken' and errand.taker == channel then
  outcome = #outcome > LARGE_BYTES and exceeded_ceiling(errand) and too_large or outcome
  charge(errand, 'errand:' .. id, RECORD_BYTES + allocated(#outcome), ERRAND_TTL)
  redis.call('HSET', record, 'state', 'done', 'outcome', outcome)
  local worker = read_field(key('lease', read_field(key('call', errand.call), 'lease') or ''), 'queue')
  if worker then
    redis.call('PUBLISH', worker, id .. ' answered')
  end
end
