-- Give a summary to each of some root sessions that were found in the snapshot store or in an earlier format.
-- One that has a summary only gets the labels, if it has been given none.
---@uses summaries, migration
---@param found {root, profile, id, labels, used, kept_until}[]  `id` and `labels` are JSON. `labels` may be
--     empty, and `kept_until` may be 0. A session that is deleted, or past all retention, is left out.
---@return Nothing, or 'older' while a worker of an earlier format is alive.

local function register(root, session)
  local used, kept_until = tonumber(session.used), tonumber(session.kept_until)
  if (tonumber(redis.call('GET', key('deleted', root))) or -1) >= used then
    return
  end
  if not has_summary(root) and (kept_until > now or session_exists(root)) then
    create_summary(root, session.profile, session.id, used)
    keep_summary_until(root, tonumber(redis.call('ZSCORE', key('workspaces'), root)) or kept_until)
  end
  if session.labels ~= '' and has_summary(root) then
    set_labels(root, session.labels, true)
  end
end

if has_older_worker() then
  return 'older'
end
for _, session in ipairs(found) do
  skip_newer_format(register, session.root, session)
end
