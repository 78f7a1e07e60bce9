-- uses: placement
-- Of the places that were to remove a deleted session's files: how many are still at it, and how many are away.
local name, profile = unpack(ARGV, 2)
local outlook, busy, away = read_fleet_view(profile), 0, 0

for index = 4, #ARGV do
  if redis.call('HEXISTS', key('place', ARGV[index], 'work'), name) == 1 then
    busy, away = busy + (outlook.live[ARGV[index]] and 1 or 0), away + (outlook.live[ARGV[index]] and 0 or 1)
  end
end
return {busy, away}
