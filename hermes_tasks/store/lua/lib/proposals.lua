-- Stores proposals, and indexes those that are pending: not applied, and of a session that is still open.
--
-- A proposal of format 1 has no masked description, so it is in no index. It can still be applied by its id.
---@uses budget, epoch

local PROPOSAL_TTL = 24 * 3600

-- Enter a proposal in the fleet's index and in its session's. `expiry` is when its record expires.
local function index_proposal(id, member, expiry)
  for _, index in ipairs({key('proposals'), key('session', member, 'proposals')}) do
    redis.call('ZREMRANGEBYSCORE', index, '-inf', now)
    write_with_ttl('ZADD', index, PROPOSAL_TTL, expiry, id)
  end
end

-- Store the proposals of a call that is finishing, unless its session has been closed meanwhile.
local function store_proposals(call_id, call, proposals)
  local INDEX_BYTES = 300
  local token = read_field(key('session', call.member), 'token')
  -- The name of a closed session may belong to a new session by now.
  if not token or read_field(key('call', call_id), 'cancel') == 'session_closed' then
    return
  end
  local expiry = now + PROPOSAL_TTL * 1000
  for _, proposal in ipairs(proposals) do
    local bytes = allocated_bytes(#proposal.arguments + #proposal.binding + #proposal.rendered + #call.name)
    charge(call, 'proposal:' .. proposal.id, RECORD_BYTES + INDEX_BYTES + bytes, PROPOSAL_TTL)
    write_with_ttl('HSET', key('proposal', proposal.id), PROPOSAL_TTL, 'format', FORMAT,
      'epoch', current_epoch(), 'member', call.member, 'token', token, 'profile', call.profile,
      'name', call.name, 'created', now, 'expiry', expiry, 'tool', proposal.tool,
      'arguments', proposal.arguments, 'binding', proposal.binding, 'rendered', proposal.rendered)
    index_proposal(proposal.id, call.member, expiry)
  end
end

-- Mark a proposal as applied by a call. Return false if it has been applied before, or may have been: in a
-- later epoch, that mark may be among the writes that Redis lost.
local function apply_proposal(id, call_id)
  local proposal_key = key('proposal', id)
  local proposal = read_fields(proposal_key, 'epoch', 'member')
  if proposal.epoch ~= current_epoch() or redis.call('HSETNX', proposal_key, 'applied', call_id) == 0 then
    return false
  end
  redis.call('ZREM', key('proposals'), id)
  redis.call('ZREM', key('session', proposal.member, 'proposals'), id)
  return true
end

-- Make a proposal pending again, if this call was to apply it and did not run.
local function release_proposal(id, call_id)
  local proposal = read_fields(key('proposal', id), 'applied', 'member', 'token', 'expiry')
  if proposal.applied == call_id then
    redis.call('HDEL', key('proposal', id), 'applied')
    if proposal.expiry and read_field(key('session', proposal.member), 'token') == proposal.token then
      index_proposal(id, proposal.member, proposal.expiry)
    end
  end
end

-- Remove the pending proposals of a session that is being closed.
local function remove_pending_proposals(account, member)
  local index = key('session', member, 'proposals')
  for _, id in ipairs(redis.call('ZRANGE', index, 0, -1)) do
    redis.call('UNLINK', key('proposal', id))
    redis.call('ZREM', key('proposals'), id)
    refund(account, 'proposal:' .. id)
  end
  redis.call('DEL', index)
end
