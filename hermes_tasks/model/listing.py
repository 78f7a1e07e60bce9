"""Describes a deferred tool: the source that provides it, and the entry that the source lists for it."""

import re
from typing import Any, Literal, NamedTuple

from hermes_tasks.model.result import Message

MCP_PREFIX = "mcp__"


def sanitize_name(name: str) -> str:
    """Replace each character that an identifier cannot contain with an underscore."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


class Origin(NamedTuple):
    """The source of a tool: an MCP server, a plugin, the gateway, or the built-in set."""

    kind: Literal["builtin", "mcp", "plugin", "gateway"]
    name: str

    @property
    def toolset(self) -> str:
        """The name of the toolset that holds all of this source's tools, such as `mcp-git`."""
        return self.kind if self.kind == self.name else f"{self.kind}-{self.name}"

    @property
    def namespace(self) -> str:
        return sanitize_name(self.name)

    @property
    def prefix(self) -> str:
        """The prefix of the names of this source's tools. Only MCP servers have one."""
        return f"{MCP_PREFIX}{self.namespace}__" if self.kind == "mcp" else ""

    def __str__(self) -> str:
        kinds = {"mcp": "MCP server", "plugin": "plugin"}
        return f"{kinds[self.kind]} '{self.name}'" if self.kind in kinds else self.kind


BUILT_IN = Origin("builtin", "builtin")
GATEWAY = Origin("gateway", "gateway")


class Listing(Message):
    """One tool as its source describes it. `parameters` and `returns` are JSON Schemas."""

    name: str
    description: str = ""
    parameters: dict[str, Any]
    returns: dict[str, Any] | None = None
    tags: list[str] = []
    examples: list[str] = []
