-- uses: limits
-- The audit trail. Each profile has its own, so that no flood of one's calls pushes out another's entries.

local AUDIT_TTL, AUDIT_ENTRIES = 365 * 24 * 3600, 100000

-- `call` is the top-level one. Every entry has the same fields, whose names Redis then stores only once.
local function record_audit(call, id, phase, facts)
  local ended = phase == 'end' and facts or {}
  write_with_ttl('XADD', key('audit', call.profile), AUDIT_TTL,
    'MAXLEN', '~', limits_of(call.profile).audit_entries or AUDIT_ENTRIES, '*',
    'format', FORMAT, 'phase', phase, 'id', id, 'session', call.name, 'tool', facts.tool or call.tool,
    'summary', facts.summary or '', 'backend', facts.backend or '', 'worker', call.worker or '',
    'decision', facts.decision or '', 'approver', ended.approver or '', 'status', ended.status or '',
    'code', ended.code or '', 'duration', ended.duration and tostring(ended.duration) or '')
  if phase == 'start' then
    write_with_ttl('SADD', key('audited'), AUDIT_TTL, call.profile)
  end
end

-- For a call of whose end no worker has told: what was known at its start, and how it was answered.
local function last_known(id, started)
  local facts, answer = cjson.decode(started), read_fields(key('approval', id), 'choice', 'approver')
  if answer.approver then
    facts.decision, facts.approver = answer.choice == 'deny' and 'deny' or 'approve', answer.approver
  end
  return facts
end

-- Ends a top-level call's trail, and that of each nested call which it leaves open.
local function close_audit(id, call, status, code, reported)
  local entries, own = redis.call('HGETALL', key('call', id, 'audited')), nil
  for index = 1, #entries, 2 do
    if entries[index] == id then
      own = reported or last_known(id, entries[index + 1])
    elseif entries[index + 1] ~= '' then
      local facts = last_known(entries[index], entries[index + 1])
      facts.status, facts.code = 'lost', status == 'lost' and code or nil
      record_audit(call, entries[index], 'end', facts)
    end
  end
  if not own then
    own = reported or {}
    record_audit(call, id, 'start', own)
  end
  own.status, own.code, own.duration = status, code, call.started and (now - call.started) / 1000 or 0
  record_audit(call, id, 'end', own)
  redis.call('DEL', key('call', id, 'audited'))
end
