"""Sources of deferred tools: the MCP servers and plugins that a worker starts and supervises.

- `manager` holds all of a worker's sources, and `source` supervises one.
- `connection` is the interface between a source and its transport.
- `mcp` and `mcp_*` implement that interface for MCP servers.
- `plugin` implements it for plugins, and `host` is the process that runs a plugin's code.
- `process_handle` and `subreaper` make sure that no child process outlives the worker.
"""
