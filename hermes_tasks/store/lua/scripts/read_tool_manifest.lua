-- Read a profile's tool manifest. Workers may differ while a change of configuration spreads, so a session
-- gets the manifest of its owner, and otherwise the one that was published last.
---@uses session_tree, ownership
---@param profile string
---@param session_key string  It may be empty.
---@return A `ToolManifest` as JSON. It is empty or nil if no worker has served the profile.

local lineage = read_lineage(session_key)
local lease = lineage and read_owner(lineage[#lineage].key)
local manifest_of_owner = lease and read_field(key('lease', lease), 'offer:' .. profile)
return manifest_of_owner or redis.call('HGET', key('offers'), profile)
