-- Store the progress of a worker's drain.
---@param lease string
---@param report_json string  A `DrainReport`.
---@return Nothing.

if read_field(key('lease', lease), 'name') then
  redis.call('HSET', key('lease', lease), 'drain', report_json)
end
