-- uses: reaper
-- A worker's configuration has changed.
local lease = ARGV[2]

local worker = read_fields(key('lease', lease), 'name', 'draining')
if worker.name and not worker.draining then
  publish(lease, cjson.decode(ARGV[3]))
  sweep('+inf')
end
