-- uses: session_tree
-- A profile's tools as the session's own worker has them, since workers may differ while a change spreads.
local profile, session = unpack(ARGV, 2)

local chain = lineage(session)
local owner = chain and read_field(key('session', chain[#chain].key), 'owner')
return owner and read_field(key('lease', owner), 'offer:' .. profile)
  or redis.call('HGET', key('offers'), profile)
