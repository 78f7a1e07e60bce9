-- uses: publishing routing sweeping
-- A worker's configuration has changed.
local lease = ARGV[2]

if redis.call('EXISTS', key('lease', lease)) == 1 then
  publish(lease, cjson.decode(ARGV[3]))
  sweep('+inf')
end
