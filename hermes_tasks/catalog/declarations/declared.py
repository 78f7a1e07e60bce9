"""The input of the renderers: the parts of a tool that appear in its declaration."""

from typing import Any, NamedTuple


class ToolDeclaration(NamedTuple):
    name: str
    path: tuple[str, ...]
    """The tool's place under the global `api` object: (name,) or (namespace, short name)."""
    description: str
    parameters: dict[str, Any]
    returns: dict[str, Any] | None = None
