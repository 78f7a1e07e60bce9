-- Store a running call's result, with its last reports and its proposals.
---@uses finish, cpu_time
---@param call_id string
---@param lease string
---@param status string
---@param outline string  The result's fields that are never dropped, as JSON.
---@param packed string  The packed result and output.
---@param message string?  The result as JSON, if it is small enough to publish to the waiters.
---@param audit_entry string?  The entry for the call's end, as JSON.
---@param has_all_output boolean  Whether `packed` has all of the live output.
---@param environment_id string?  The environment that the call has used.
---@param environment_cpu_ms number  That environment's total CPU time.
---@param engine_cpu_ms number  The CPU time of the call's JavaScript program.
---@param reports {number, kind, data}[]  The reports that the worker has not seen stored.
---@param proposals {id, tool, arguments, binding, rendered}[]
---@return 1, or 0 if the call is no longer running under this lease.

local ALWAYS_STORED_BYTES = 128 * 1024 -- a result up to this size is stored even past the storage ceiling

local function total_bytes()
  local bytes = #packed + #(audit_entry or '')
  for _, report in ipairs(reports) do
    bytes = bytes + #report.number + #report.kind + #report.data
  end
  for _, proposal in ipairs(proposals) do
    bytes = bytes + #proposal.id + #proposal.tool + #proposal.arguments + #proposal.binding
      + #proposal.rendered
  end
  return bytes
end

local function finish()
  local call = read_call_to_finish(call_id)
  if call.state ~= 'running' or call.lease ~= lease then
    redis.call('SREM', key('lease', lease, 'calls'), call_id)
    return 0
  end
  local outcome = cjson.decode(outline)
  local is_unapplied = call.proposal and outcome.code == 'tool_unavailable' and outcome.started == false
  if outcome.code == 'overloaded' or is_unapplied then -- nothing ran, so allow a retry
    release_idempotency_key(call_id)
    call.idempotency = false
  end
  local result = {outline = outline, has_all_output = has_all_output, last_events = {}}
  store_reports(call_id, call, reports, function(kind, data)
    if IS_FULL then
      call.has_gap = 1
    else
      table.insert(result.last_events, {kind = kind, data = data})
    end
  end)
  if total_bytes() > ALWAYS_STORED_BYTES and exceeded_ceiling(call) then
    result.is_dropped = true
  else
    result.packed, result.message = packed, message
  end
  if #proposals > 0 and not (call.is_deleted or result.is_dropped) then
    store_proposals(call_id, call, proposals)
  end
  result.audit_entry = audit_entry and cjson.decode(audit_entry)
  if environment_id then
    run_isolated(record_environment_cpu, environment_id, environment_cpu_ms)
  end
  if engine_cpu_ms > 0 and not call.is_deleted then
    run_isolated(add_cpu_time, call.session, engine_cpu_ms)
  end
  finish_call(call_id, call, status, outcome.code or '', result)
  return 1
end

local reply = finish()
admit_pending()
return reply
