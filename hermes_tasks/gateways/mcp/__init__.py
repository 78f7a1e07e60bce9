"""An MCP server that offers a session's tools to MCP clients. It needs the extra `mcp`."""
