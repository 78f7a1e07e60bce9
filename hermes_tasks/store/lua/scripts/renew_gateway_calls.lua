-- A gateway shows that it is still at these errands. Gives those that nobody waits for any more.
local unwanted = {}
for index = 2, #ARGV do
  local errand = read_fields(key('errand', ARGV[index]), 'state', 'call')
  if errand.state == 'taken' and read_field(key('call', errand.call), 'state') == 'running' then
    redis.call('HINCRBY', key('errand', ARGV[index]), 'beats', 1)
  else
    table.insert(unwanted, ARGV[index])
  end
end
return unwanted
