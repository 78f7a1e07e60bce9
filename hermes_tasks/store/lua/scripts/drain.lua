-- uses: reaper
-- A worker is stopping. It keeps its lease for the calls that it is running, and is sent no more.
local lease = ARGV[2]

if read_field(key('lease', lease), 'name') then
  withdraw(lease)
  await_successor(lease)
  redis.call('HSET', key('lease', lease), 'draining', 1)
  sweep('+inf')
end
