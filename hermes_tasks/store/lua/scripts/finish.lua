-- uses: finish
-- A running call's result, after the `count` reports that its worker has not seen stored, and then the calls that it
-- proposes: an id, a tool, arguments and a binding for each. Refused once the call is no longer this lease's.
-- `folds` says that `packed` has all of the live output, and `message` is the result as text, if that is small.
local id, lease, status, outline, packed, message, reported, folds, count = unpack(ARGV, 2, 10)
local first_proposed = 11 + 3 * count
local ALWAYS_STORED_BYTES = 128 * 1024

local call = read_call_to_finish(id)
if call.state ~= 'running' or call.lease ~= lease then
  redis.call('SREM', key('lease', lease, 'calls'), id)
  return 0
end
local ending, later, size = cjson.decode(outline), {}, 0
if ending.code == 'overloaded'
  or call.proposal and ending.code == 'tool_unavailable' and ending.started == false then
  release_idempotency_key(id)
  call.idempotency = false
end
store_reports(id, call, 11, count, function(kind, data)
  if IS_FULL then
    call.has_gap = 1
  else
    table.insert(later, {kind, data})
  end
end)
for index = 6, #ARGV do
  size = size + #ARGV[index]
end
if size - #message > ALWAYS_STORED_BYTES and exceeded_ceiling(call) then
  packed, message = nil, ''
end
for index = first_proposed, (call.is_deleted or not packed) and 0 or #ARGV, 4 do
  charge(call, 'proposal:' .. ARGV[index], RECORD_BYTES + allocated(#ARGV[index + 2] + #ARGV[index + 3]), UNFINISHED_TTL)
  write_with_ttl('HSET', key('proposal', ARGV[index]), UNFINISHED_TTL, 'format', FORMAT, 'epoch', epoch(),
    'member', call.member, 'token', read_field(key('session', call.member), 'token') or '', 'profile', call.profile,
    'tool', ARGV[index + 1], 'arguments', ARGV[index + 2], 'binding', ARGV[index + 3])
end
finish_call(id, call, status, ending.code or '', {
  outline = outline, packed = packed, is_dropped = not packed, message = message ~= '' and message, later = later,
  folds = folds == '1', reported = reported ~= '' and cjson.decode(reported) or nil,
})
return 1
