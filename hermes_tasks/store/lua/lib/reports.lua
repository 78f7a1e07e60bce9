-- uses: audit budget
-- What a worker reports of a running call: live events, and audit entries.

local EVENT_BYTES, CHARGE_STEP = 64, 16 * 1024

-- A call's record counts its events' bytes. Its ledger entry follows in steps, which keeps most events cheap.
local function is_next_step(call, bytes)
  local before = tonumber(call.event_bytes) or 0
  return math.floor((before + bytes) / CHARGE_STEP) > math.floor(before / CHARGE_STEP)
end

-- The caller stores `call.event_bytes`.
local function count_event(id, call, bytes)
  local is_due = is_next_step(call, bytes)
  call.event_bytes = (tonumber(call.event_bytes) or 0) + bytes
  if is_due then
    charge(call, 'call:' .. id, call.event_bytes, UNFINISHED_TTL)
  end
end

-- Audits a start or an end, once however often it is sent. Those of nested calls are events too.
local function audit_entry(parent, call, facts, add_event)
  local audited = key('call', parent, 'audited')
  local known = redis.call('HGET', audited, facts.id)

  local function announce(kind, event)
    if facts.id ~= parent then
      event.call_id, event.tool = facts.id, facts.tool
      add_event(kind, cjson.encode(event))
    end
  end

  if not known then
    write_with_ttl('HSET', audited, UNFINISHED_TTL, facts.id, cjson.encode(facts))
    record_audit(call, facts.id, 'start', facts)
    announce('nested_started', {summary = facts.summary})
  end
  if facts.status and known ~= '' then
    redis.call('HSET', audited, facts.id, '')
    record_audit(call, facts.id, 'end', facts)
    announce('nested_finished', {status = facts.status, duration = facts.duration})
  end
end

-- Takes `count` reports from ARGV, each a number, a kind and its data. The numbers rise, so a repeat is passed over.
-- The caller stores `call.reported`.
local function store_reports(id, call, first, count, add_event)
  for index = first, first + 3 * count - 1, 3 do
    local number, kind, data = tonumber(ARGV[index]), ARGV[index + 1], ARGV[index + 2]
    if number > (tonumber(call.reported) or 0) then
      call.reported = number
      if kind == 'audit' then
        audit_entry(id, call, cjson.decode(data), add_event)
      else
        add_event(kind, data)
      end
    end
  end
end
