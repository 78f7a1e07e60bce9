-- Hand the versions of the files that sessions last saw to a new environment, and remove them from Redis.
---@uses processes
---@param root_ref string  The root's session ref.
---@param environment_id string
---@param files string  Identifies the environment's files, as "<place> <borrowed folder>".
---@return A flat list of session refs, each followed by its versions as JSON. It is empty if the previous
--     environment had other files.

local record_key = resolve_session_ref(root_ref)
if not record_key then
  return {}
end
local seen_key, account = record_key .. ':seen_files', find_account(record_key)
local seen = {}
if read_field(record_key, 'seen_files_of') == files then
  seen = redis.call('HGETALL', seen_key)
end
-- They are not kept, because they would be out of date if this environment were lost without saving its own.
remove_droppable(account, seen_key)
redis.call('HSET', record_key, 'seen_files_in', environment_id, 'seen_files_of', files)
return seen
