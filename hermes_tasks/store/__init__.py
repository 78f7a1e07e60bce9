"""Every Redis key and Lua script, behind typed functions. `lua/common.lua` has the map of keys."""
