"""Turns the tool listings of one source into `Tool` objects."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Generic

from hermes_tasks.catalog.schema import compile_schema
from hermes_tasks.catalog.search.index import Index, SearchDocument
from hermes_tasks.catalog.tool import Arguments, ContextT, Tool
from hermes_tasks.common.text import shorten
from hermes_tasks.model.arguments import check_nesting
from hermes_tasks.model.listing import MCP_PREFIX, Listing, Origin, sanitize_name
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.toolsets.names import RESERVED_TOOL_NAMES

MAX_TOOLS = 20_000
MAX_NAME_CHARS = 128
MAX_LISTING_CHARS = 256 * 1024


class ToolRegistry(Generic[ContextT]):
    """The deferred tools of one source (an MCP server, a plugin or the gateway), by name.

    An invalid listing is left out and recorded in `refused` with the reason, so that the source's other
    tools still load. A registry is immutable: when a source's list changes, a new registry is built.
    """

    def __init__(
        self,
        origin: Origin,
        revision: str,
        listings: Iterable[Listing],
        run: Callable[[str, str, ContextT, Arguments], Any],
        refused: Mapping[str, str] | None = None,
    ) -> None:
        """`run` is called with the source's own name for the tool, its identity, a context and arguments."""
        self.origin = origin
        self.revision = revision
        self.tools: dict[str, Tool[ContextT]] = {}
        self.refused = dict(refused or {})
        for listing in listings:
            name = origin.prefix + sanitize_name(listing.name)
            try:
                identity = self._validate_and_hash(name, listing)
            except (ValueError, CallFailedError) as error:
                self.refused[shorten(listing.name)] = shorten(str(error).partition("\n")[0], 300)
                continue
            self.tools[name] = Tool(
                name,
                listing.description,
                listing.parameters,
                partial(run, listing.name, identity),
                returns=listing.returns,
                takes_json=True,
                origin=origin,
                identity=identity,
                tags=listing.tags,
                examples=listing.examples,
            )

    @cached_property
    def identities(self) -> frozenset[str]:
        return frozenset(it.identity for it in self.tools.values())

    @cached_property
    def index(self) -> Index:
        """The search index, which is built on first use."""
        return Index(list(map(_search_document, self.tools.values())))

    def _validate_and_hash(self, name: str, listing: Listing) -> str:
        """Return the tool's identity. Raise `ValueError` or `CallFailedError` if the listing is invalid.

        Grants and proposals store the identity, so a change to what is hashed invalidates them.
        """
        if not 0 < len(listing.name) <= MAX_NAME_CHARS:
            raise ValueError(f"Its name must have 1 to {MAX_NAME_CHARS} characters.")
        if name in RESERVED_TOOL_NAMES or (self.origin.kind == "plugin" and name.startswith(MCP_PREFIX)):
            raise ValueError("Its name is reserved.")
        if name in self.tools:
            raise ValueError(f"An earlier tool has the name {name}.")
        if len(self.tools) >= MAX_TOOLS:
            raise ValueError(f"A source can have at most {MAX_TOOLS:,} tools.")
        check_nesting([listing.parameters, listing.returns])
        text = json.dumps([self.origin, self.revision, listing.model_dump()], sort_keys=True)
        if len(text) > MAX_LISTING_CHARS:
            raise ValueError(f"Its description and schemas are over {MAX_LISTING_CHARS // 1024} KiB.")
        for which, schema in (("input", listing.parameters), ("output", listing.returns or {})):
            try:
                compile_schema(schema)
            except ValueError as error:
                raise ValueError(f"Its {which} schema does not compile: {error}") from None
        if "object" not in listing.parameters.get("type", "object"):
            raise ValueError("Its input schema is not that of an object.")
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def _search_document(tool: Tool[Any]) -> SearchDocument:
    parameters = [
        f"{name} {it.get('description', '') if isinstance(it, dict) else ''}"
        for name, it in tool.parameters.get("properties", {}).items()
    ]
    return SearchDocument(
        tool.name,
        tool.short_name,
        tool.origin.namespace,
        tool.description,
        tool.tags,
        tool.examples,
        parameters,
    )
