"""The connector for MCP servers. The SDK is large and optional, so the first connection imports it."""

import hashlib
import json

from hermes_tasks.catalog.sources.connection import ConnectionCallbacks, SourceConnection
from hermes_tasks.config.sources import McpServer


class McpConnector:
    """Opens connections to one MCP server, local or remote."""

    def __init__(self, server: McpServer) -> None:
        self.is_process = server.command is not None
        self._server = server
        self._revision = hashlib.sha256(
            json.dumps([server.command, server.args, server.url]).encode()
        ).hexdigest()

    def revision(self) -> str:
        return self._revision

    def open(self, label: str, callbacks: ConnectionCallbacks) -> SourceConnection:
        try:
            from hermes_tasks.catalog.sources.mcp_connection import McpConnection
        except ImportError as error:
            raise OSError(f"{error}. Install this package with its extra 'mcp'.") from error
        return McpConnection(self._server, label, callbacks)
