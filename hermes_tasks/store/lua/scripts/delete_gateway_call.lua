-- uses: budget
-- Its worker has the outcome.
local name = 'errand:' .. ARGV[2]

local errand = read_fields(key(name), 'session', 'profile')
if errand.session then
  redis.call('UNLINK', key(name))
  discharge(errand, name)
end
