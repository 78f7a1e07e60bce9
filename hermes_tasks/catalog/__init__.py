"""Tool definitions, argument validation, and the catalog of deferred tools.

A built-in tool is always in a model's tool list. A deferred tool comes from an MCP server, a plugin or the
gateway, and a model finds and calls it with `tool_search`, `tool_describe` and `tool_call`.

- `tool` and `schema`: what a tool is, and how its arguments are validated.
- `sources`: the MCP servers and plugins that a worker supervises.
- `registry` and `view`: the tools of one source, and those that one session can see.
- `search` and `declarations`: ranking for `tool_search`, and type stubs for `tool_describe`.
"""
