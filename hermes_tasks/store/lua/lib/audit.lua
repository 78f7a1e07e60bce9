-- Writes the audit trail. Each profile has its own stream, so that a flood of calls in one profile cannot
-- push out the entries of another.
---@uses limits

-- Append the `start` or `end` entry of the call `id`. `call` is the record of its top-level call.
-- Every entry has the same fields, because Redis then stores their names only once.
local function record_audit(call, id, phase, entry)
  local DEFAULT_MAX_ENTRIES = 100000
  local outcome = phase == 'end' and entry or {}
  write_with_ttl('XADD', key('audit', call.profile), YEAR,
    'MAXLEN', '~', read_limits(call.profile).audit_entries or DEFAULT_MAX_ENTRIES, '*',
    'format', FORMAT, 'phase', phase, 'id', id, 'session', call.name, 'tool', entry.tool or call.tool,
    'summary', entry.summary or '', 'backend', entry.backend or '', 'worker', call.worker or '',
    'decision', entry.decision or '', 'approver', outcome.approver or '', 'status', outcome.status or '',
    'code', outcome.code or '', 'duration', outcome.duration and tostring(outcome.duration) or '')
  if phase == 'start' then
    write_with_ttl('SADD', key('audited'), YEAR, call.profile)
  end
end

-- Build the end entry of a call whose end no worker reported, from its start entry and its approval.
local function infer_end_entry(id, start_json)
  local entry, answer = cjson.decode(start_json), read_fields(key('approval', id), 'choice', 'approver')
  if answer.choice and answer.choice ~= 'withdrawn' then
    entry.decision = (answer.choice == 'deny' or answer.choice == 'timeout') and 'deny' or 'approve'
    entry.approver = entry.approver or answer.approver or nil
  end
  return entry
end

-- Audit the end of a top-level call, and of each nested call that it leaves unfinished. If the call's start
-- was never audited, audit that too. `reported_entry` is the worker's end entry, if it sent one.
local function close_audit(id, call, status, code, reported_entry)
  local starts, own_entry = redis.call('HGETALL', key('call', id, 'audited')), nil
  for index = 1, #starts, 2 do
    local audited_id, start_json = starts[index], starts[index + 1]
    if audited_id == id then
      own_entry = reported_entry or infer_end_entry(id, start_json)
    elseif start_json ~= '' then
      local entry = infer_end_entry(audited_id, start_json)
      entry.status = 'lost'
      entry.code = status == 'lost' and code or nil
      record_audit(call, audited_id, 'end', entry)
    end
  end
  if not own_entry then
    own_entry = reported_entry or {}
    record_audit(call, id, 'start', own_entry)
  end
  own_entry.status, own_entry.code = status, code
  own_entry.duration = call.started and (now - call.started) / 1000 or 0
  record_audit(call, id, 'end', own_entry)
  redis.call('DEL', key('call', id, 'audited'))
end
