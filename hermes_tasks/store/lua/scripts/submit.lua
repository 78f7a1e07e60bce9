-- uses: session_tree finish
-- Stores a call, and sends its task when its turn comes. Sent twice with one id, it does so once.
-- `sent_in` is given with a repeat: the epoch that the first attempt, whose reply never came, may have reached.
local id, member, task, label, tool, operation, arguments, timeout, idempotency, digest, refusal, waiter,
  not_after, sent_in, proposal, gateway, packed_refusal, audited = unpack(ARGV, 2)
local record = key('call', id)

local function reply(outcome, call_id, facts)
  return {outcome, call_id or id, epoch(), now, facts and cjson.encode(facts)}
end

if read_field(record, 'state') then
  return reply('known')
end
local may_have_run = sent_in ~= '' and sent_in ~= epoch()
if now > tonumber(not_after) and not may_have_run then
  return reply('late') -- Redis stood still, and its client has been told that the call failed
end
local chain = lineage(member)
if not chain then
  return reply('no_session')
end
local session, owner = chain[#chain].key, read_fields(key('session', member), 'profile', 'name')
local call = {session = session, profile = owner.profile, task = task, label = label, size = #arguments, created = now}
local optional = {}

local function also(name, value)
  call[name] = value
  table.insert(optional, name)
  table.insert(optional, value)
end

if idempotency ~= '' then
  local earlier = redis.call('GET', key('key', idempotency))
  local earlier_digest = earlier and read_field(key('call', earlier), 'digest')
  if earlier_digest then
    return reply(earlier_digest == digest and 'known' or 'conflict', earlier)
  end
end
refuse_if_full()
if idempotency ~= '' then
  redis.call('SET', key('key', idempotency), id, 'EX', UNFINISHED_TTL)
  also('idempotency', key('key', idempotency))
  also('digest', digest)
end
if proposal ~= '' then
  also('proposal', proposal)
end
if audited == '0' then
  also('is_unaudited', 1)
end
if gateway ~= '' then
  also('gateway', gateway)
end
if timeout ~= '' then
  also('deadline', now + timeout)
end

add_call(id, call, 'tool', tool, 'operation', operation, 'arguments', arguments, 'name', owner.name,
  'member', member, unpack(optional))
prolong(chain)
write_with_ttl('LPUSH', key('recent'), RESULT_TTL, id)
redis.call('LTRIM', key('recent'), 0, 999)
local is_over = refusal ~= '' or may_have_run
local has_to_wait = not is_over and must_wait(call)
local past = not may_have_run and exceeded_budget(call) or not is_over and exceeded_limit(call, has_to_wait)
if past then
  release_idempotency_key(id)
  end_call(id, 'error', 'overloaded', past)
  return reply('overloaded', id, past)
end
write_with_ttl('SADD', key('session', session, 'calls'), UNFINISHED_TTL, id)
if refusal ~= '' then
  finish_call(id, read_call_to_finish(id), 'error', cjson.decode(refusal).code,
    {outline = refusal, packed = packed_refusal, reported = {decision = 'deny'}})
  return reply('known')
end
if may_have_run then
  end_call(id, 'lost', 'broker_reset')
  return reply('known')
end
if waiter ~= '' then
  write_with_ttl('SADD', record .. ':waiters', 60, waiter)
end
accept(id, call, has_to_wait)
return reply('sent')
