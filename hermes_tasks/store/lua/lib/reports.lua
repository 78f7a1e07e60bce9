-- Stores what a worker reports of a running call: live events and audit entries.
---@uses audit, budget

-- A call's record counts the bytes of its events exactly. Its ledger entry is updated only each 16 KiB, which
-- keeps most events cheap. Return whether an event of this size is one that updates it.
local function is_charge_due(call, bytes)
  local STEP_BYTES = 16 * 1024
  local before = tonumber(call.event_bytes) or 0
  return math.floor((before + bytes) / STEP_BYTES) > math.floor(before / STEP_BYTES)
end

-- Add an event's size to `call.event_bytes`, which the caller must store.
local function count_event(id, call, bytes)
  local is_due = is_charge_due(call, bytes)
  call.event_bytes = (tonumber(call.event_bytes) or 0) + bytes
  if is_due then
    charge(call, 'call:' .. id, call.event_bytes, UNFINISHED_TTL)
  end
end

-- Audit the start of `entry.id`, and its end if the entry has a status. Each is audited once, however often
-- it is reported. A nested call's start and end are also events of its top-level call.
local function store_audit_report(parent_id, parent, entry, add_event)
  local audited_key = key('call', parent_id, 'audited')
  local start_json = redis.call('HGET', audited_key, entry.id)

  local function add_event_if_nested(kind, event)
    if entry.id ~= parent_id then
      event.call_id, event.tool = entry.id, entry.tool
      add_event(kind, cjson.encode(event))
    end
  end

  if not start_json then
    write_with_ttl('HSET', audited_key, UNFINISHED_TTL, entry.id, cjson.encode(entry))
    record_audit(parent, entry.id, 'start', entry)
    add_event_if_nested('nested_started', {summary = entry.summary})
  elseif start_json ~= '' and entry.approver and not entry.status then -- it has been approved since
    redis.call('HSET', audited_key, entry.id, cjson.encode(entry))
  end
  if entry.status and start_json ~= '' then
    redis.call('HSET', audited_key, entry.id, '')
    record_audit(parent, entry.id, 'end', entry)
    add_event_if_nested('nested_finished', {status = entry.status, duration = entry.duration})
  end
end

-- Audit the reports that are audit entries, and pass each event to `add_event(kind, data)`. A call's reports
-- have rising numbers, so repeated ones are skipped. The caller must store `call.reported`, the last number.
local function store_reports(id, call, reports, add_event)
  for _, report in ipairs(reports) do
    local number = tonumber(report.number)
    if number > (tonumber(call.reported) or 0) then
      call.reported = number
      if report.kind == 'audit' then
        store_audit_report(id, call, cjson.decode(report.data), add_event)
      else
        add_event(report.kind, report.data)
      end
    end
  end
end
