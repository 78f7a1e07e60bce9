"""Every Redis key and Lua script, behind typed functions. `lua/lib/common.lua` has the map of keys."""
