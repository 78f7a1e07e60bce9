-- uses: processes
-- Holds the versions of files that sessions last saw, from the end of one environment to the start of the next.
-- `files` says which files an environment has. What follows it is each shell and its versions.
local step, root_shell, environment, files = unpack(ARGV, 2, 5)
local session = session_of(root_shell)
if not session then
  return {}
end
local name, owner = session .. ':seen_files', owner_of(session)

if step == 'take' then
  local stored = read_field(session, 'seen_files_of') == files and redis.call('HGETALL', name) or {}
  -- Should this environment be lost, they would be out of date by the next.
  remove_droppable(owner, name)
  redis.call('HSET', session, 'seen_files_in', environment, 'seen_files_of', files)
  return stored
end
-- One that ends after its successor has started has nothing up to date.
if read_field(session, 'seen_files_in') == environment and not IS_FULL and not exceeded_ceiling(owner) then
  local bytes = 0
  for index = 6, #ARGV, 2 do
    if session_of(ARGV[index]) then
      write_with_ttl('HSET', name, SESSION_TTL, ARGV[index], ARGV[index + 1])
      bytes = bytes + 300 + allocated(#ARGV[index + 1])
    end
  end
  if bytes > 0 then
    charge(owner, ledger_name(name), bytes, SESSION_TTL, DROPPABLE)
  end
end
