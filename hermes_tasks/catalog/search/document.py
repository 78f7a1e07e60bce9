"""The searchable text of a tool."""

from collections.abc import Sequence
from typing import NamedTuple


class SearchDocument(NamedTuple):
    name: str
    """The full name, such as `mcp__git__git_status`."""
    short_name: str
    namespace: str
    description: str
    tags: Sequence[str] = ()
    examples: Sequence[str] = ()
    parameters: Sequence[str] = ()
    """The name and description of each parameter."""
