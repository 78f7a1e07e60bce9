-- Fail if the server withholds anything that lib/epoch.lua may need. This writes nothing.
---@uses epoch
---@return Nothing.

read_info('server', 'run_id')
read_info('persistence', 'aof_enabled')
for _, name in ipairs({'master_replid', 'master_replid2', 'repl_backlog_active'}) do
  read_info('replication', name)
end
