-- uses: publishing routing sweeping
-- A worker is stopping. It keeps its lease for the calls that it is running, and is sent no more.
local lease = ARGV[2]

if redis.call('EXISTS', key('lease', lease)) == 1 then
  withdraw(lease)
  redis.call('HSET', key('lease', lease), 'draining', 1)
  sweep('+inf')
end
