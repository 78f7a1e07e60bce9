"""A deferred tool as its source lists it, and how it is named."""

import re
from typing import Any, Literal, NamedTuple

from hermes_tasks.model.result import Message

MCP_PREFIX = "mcp__"


def sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


class Origin(NamedTuple):
    kind: Literal["builtin", "mcp", "plugin", "gateway"]
    name: str

    @property
    def toolset(self) -> str:
        return self.kind if self.kind == self.name else f"{self.kind}-{self.name}"

    @property
    def namespace(self) -> str:
        return sanitize_name(self.name)

    @property
    def prefix(self) -> str:
        """What the names of its tools start with."""
        return f"{MCP_PREFIX}{self.namespace}__" if self.kind == "mcp" else ""

    def __str__(self) -> str:
        kinds = {"mcp": "MCP server", "plugin": "plugin"}
        return f"{kinds[self.kind]} '{self.name}'" if self.kind in kinds else self.kind


BUILT_IN = Origin("builtin", "builtin")
GATEWAY = Origin("gateway", "gateway")


class Listing(Message):
    name: str
    description: str = ""
    parameters: dict[str, Any]
    returns: dict[str, Any] | None = None
    tags: list[str] = []
    examples: list[str] = []
