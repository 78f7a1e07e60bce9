-- Stop routing calls to a worker that is shutting down. It keeps its lease for the calls that it is running.
---@uses reaper
---@param lease string
---@return Nothing.

if read_field(key('lease', lease), 'name') then
  withdraw_manifest(lease)
  await_successor(lease)
  redis.call('HSET', key('lease', lease), 'draining', 1)
  sweep('+inf')
end
admit_pending()
