"""All that the fleet keeps in Redis, behind typed functions.

Whatever must be atomic is a Lua script in `lua/scripts/`, whose header says what it takes and returns.
`lua/lib/keys.lua` lists every key, and `scripts.py` explains how a script is put together.
"""
