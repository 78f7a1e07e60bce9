-- uses: placement
-- Gives a running environment a new lifetime, maximum age and retention, and has the next sweep look at it.
-- Refused while another live worker holds it.
local id, lease, facts = unpack(ARGV, 2)
local name, record = key('environment', id), cjson.decode(facts)

local holder = read_field(name, 'holder')
if not holder or (holder ~= lease and redis.call('EXISTS', key('lease', holder)) == 1) then
  return 0
end
local longest = record.max_age_seconds + record.lifetime_seconds + UNFINISHED_TTL
write_with_ttl('HSET', name, math.ceil(longest), 'facts', facts)
redis.call('ZADD', key('environments'), 'XX', 'LT', now, id)
if record.persistent and read_field(key('session', record.session), 'environment') == id then
  retain_workspace(record.session, longest + record.retention_seconds)
end
return 1
