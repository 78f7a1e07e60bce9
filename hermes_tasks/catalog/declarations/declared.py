"""What is declared of a tool."""

from typing import Any, NamedTuple


class ToolDeclaration(NamedTuple):
    name: str
    path: tuple[str, ...]
    """Where it is under `api`, in one segment or two."""
    description: str
    parameters: dict[str, Any]
    returns: dict[str, Any] | None = None
