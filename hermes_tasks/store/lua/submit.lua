-- uses: family routing
-- Stores a call and sends its task. Sent twice with one id, it does so once.
local id, member, task, label, tool, operation, arguments, timeout, idempotency, digest, refusal, waiter =
  unpack(ARGV, 2)
local record = key('call', id)

if redis.call('EXISTS', record) == 1 then
  return {'known', id}
end
local chain = lineage(member)
if not chain then
  return {'no_session'}
end
local session, owner = chain[#chain].key, fields(key('session', member), 'profile', 'name')
local call = {session = session, profile = owner.profile, task = task, label = label}
local optional = {}
if idempotency ~= '' then
  local earlier = redis.call('GET', key('key', idempotency))
  local earlier_digest = earlier and redis.call('HGET', key('call', earlier), 'digest')
  if earlier_digest then
    return {earlier_digest == digest and 'known' or 'conflict', earlier}
  end
  redis.call('SET', key('key', idempotency), id, 'EX', UNFINISHED_TTL)
  optional = {'idempotency', key('key', idempotency), 'digest', digest}
end
if timeout ~= '' then
  call.deadline = now + timeout
  table.insert(optional, 'deadline')
  table.insert(optional, call.deadline)
end

add_call(id, call, 'tool', tool, 'operation', operation, 'arguments', arguments, 'name', owner.name,
  'member', member, unpack(optional))
prolong(chain)
keep('LPUSH', key('recent'), RESULT_TTL, id)
redis.call('LTRIM', key('recent'), 0, 999)
if refusal ~= '' then
  finish(id, 'error', 'finished', refusal)
  return {'known', id}
end
keep('SADD', key('session', session, 'calls'), UNFINISHED_TTL, id)
if waiter ~= '' then
  keep('SADD', record .. ':waiters', 60, waiter)
end
dispatch(id, call)
return {'sent', id}
