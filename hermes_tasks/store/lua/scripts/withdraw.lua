-- Stop routing calls to a worker that is stopping or draining. It keeps its lease for the calls that it is
-- running.
---@uses reaper
---@param lease string
---@param reason string?  A `Withdrawal`. Without one, the worker may publish its manifest again.
---@return Nothing.

if not reason then
  redis.call('HDEL', key('lease', lease), 'withdrawn')
elseif read_field(key('lease', lease), 'name') then
  withdraw_manifest(lease)
  if reason ~= 'drained' then
    await_successor(lease)
  end
  if read_field(key('lease', lease), 'withdrawn') ~= reason then
    redis.call('HSET', key('lease', lease), 'withdrawn', reason)
    sweep('+inf')
  end
end
admit_pending()
