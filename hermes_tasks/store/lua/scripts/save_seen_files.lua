-- Store the versions of the files that sessions last saw in an environment that is ending, for the next one.
---@uses processes
---@param root_ref string  The root's session ref.
---@param environment_id string
---@param seen {session_ref, versions}[]  The versions are JSON.
---@return Nothing.

local FIELD_OVERHEAD_BYTES = 300
local record_key = resolve_session_ref(root_ref)
if not record_key then
  return
end
local seen_key, account = record_key .. ':seen_files', find_account(record_key)
-- If a later environment has already started, these versions are out of date.
if read_field(record_key, 'seen_files_in') ~= environment_id or IS_FULL or exceeded_ceiling(account) then
  return
end
local bytes = 0
for _, entry in ipairs(seen) do
  if resolve_session_ref(entry.session_ref) then
    write_with_ttl('HSET', seen_key, SESSION_TTL, entry.session_ref, entry.versions)
    bytes = bytes + FIELD_OVERHEAD_BYTES + allocated_bytes(#entry.versions)
  end
end
if bytes > 0 then
  charge(account, ledger_name(seen_key), bytes, SESSION_TTL, DROPPABLE)
end
