"""Which tools a session may call. The client and the worker both work it out from a `ToolManifest`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hermes_tasks.common.text import suggest
from hermes_tasks.model.errors import ScopeError
from hermes_tasks.model.formats import FORMAT
from hermes_tasks.model.listing import GATEWAY, MCP_PREFIX, Origin
from hermes_tasks.model.result import Message
from hermes_tasks.toolsets.names import (
    DEFERRED_ACCESS_TOOLS,
    RESERVED_TOOL_NAMES,
    TOOLSETS,
    expand_toolsets,
    is_source_toolset,
    source_wildcard,
)

MadeBy = Literal["gateway", "python", "javascript", "plugin"]


class Selection(Message):
    """What one opening of a session asked for. A session's scope is what all of its selections allow."""

    toolsets: list[str] | None = None
    disabled_toolsets: list[str] = []
    additional_tools: list[str] = []
    plan_mode: bool = False
    depth: int = 0
    """How many sessions stand above the one that it is for."""
    is_resumed: bool = False

    @classmethod
    def of(
        cls,
        toolsets: Iterable[str] | None,
        disabled: Iterable[str] | None,
        additional: Iterable[str] | None,
        *,
        plan_mode: bool,
        depth: int = 0,
    ) -> "Selection":
        def names(given: Iterable[str] | None) -> list[str]:
            return [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))

        return cls(
            toolsets=None if toolsets is None else names(toolsets),
            disabled_toolsets=names(disabled),
            additional_tools=names(additional),
            plan_mode=plan_mode,
            depth=depth,
        )

    def check(self, manifest: "ToolManifest | None", gateway_tools: bool) -> None:
        toolsets = manifest.toolsets if manifest else TOOLSETS
        caveat = "" if manifest else " Only the built-in ones are known until a worker has started."
        for name in [*(self.toolsets or []), *self.disabled_toolsets]:
            if name not in toolsets and (manifest or not is_source_toolset(name)):
                raise ScopeError(f"There is no toolset {name!r}. {suggest(name, toolsets)}{caveat}")
        sources = [*(manifest.sources if manifest else []), *[GATEWAY] * gateway_tools]
        for name in self.additional_tools:
            may_come = not manifest and name.startswith(MCP_PREFIX)
            if not (name in RESERVED_TOOL_NAMES or may_come or any(may_provide(it, name) for it in sources)):
                raise ScopeError(f"There is no tool {name!r}. {suggest(name, RESERVED_TOOL_NAMES)}{caveat}")

    def with_gateway_tools(self) -> "Selection":
        """Giving them asks for them, as `additional_tools` does."""
        if self.toolsets is None:
            return self
        return self.model_copy(update={"toolsets": [*self.toolsets, GATEWAY.toolset]})


def may_provide(origin: Origin, name: str) -> bool:
    """As far as can be told without its list of tools, which changes."""
    is_possible = name not in RESERVED_TOOL_NAMES and ":" not in name and name.startswith(origin.prefix)
    return is_possible and not (origin.kind == "plugin" and name.startswith(MCP_PREFIX))


class ManifestEntry(Message):
    name: str
    description: str
    parameters: dict[str, Any]
    helper: str | None = None
    """How a Python program calls this tool, if it can."""
    is_available: bool = True
    is_read_only: bool = False


@dataclass(frozen=True)
class Scope:
    tools: tuple[str, ...]
    """Those that a model is told of."""
    helpers: tuple[str, ...]
    """What its Python programs may call."""
    unavailable: tuple[str, ...]
    """Those that would be among them, if the profile could serve them."""
    sources: tuple[Origin, ...]
    """Those of which it may have a tool."""
    lists: tuple[frozenset[str], ...]
    """A deferred tool has to be on each of them."""
    disabled: frozenset[str]
    plan_mode: bool

    def filter_in_scope(self, origin: Origin, names: Iterable[str]) -> set[str]:
        """Those among a source's tools that are in scope."""
        partial = [it for it in self.lists if source_wildcard(origin) not in it]
        return set(names).intersection(*partial) - self.disabled if origin in self.sources else set()


class ToolManifest(Message):
    """A profile as its workers publish it. It holds no secret."""

    version: int = FORMAT
    tools: list[ManifestEntry]
    toolsets: dict[str, list[str]]
    ceilings: list[Selection]
    """The profile's own toolsets, and those of the pool's policy."""
    scoped_helpers: bool
    overrides: list[str]
    """What a session may choose for itself."""
    sources: list[Origin] = []
    always_bridged: bool = False
    bridged_programs: bool = True

    def scope(self, selections: Sequence[Selection], gateway_tools: bool) -> Scope:
        """A session's own come first, then its parent's. The first that names toolsets gives the order."""
        everything = [*selections, *(it.with_gateway_tools() for it in self.ceilings)]
        disabled = frozenset(
            expand_toolsets((name for it in everything for name in it.disabled_toolsets), self.toolsets)
        )
        asked = [self._requested_tools(it, selections) for it in everything if it.toolsets is not None]
        lists = tuple(map(frozenset, asked))
        sources = tuple(
            origin
            for origin in [*self.sources, *[GATEWAY] * gateway_tools]
            if source_wildcard(origin) not in disabled
            and all(
                source_wildcard(origin) in it or any(may_provide(origin, name) for name in it) for it in lists
            )
        )
        enabled = [
            it.name for it in self.tools if it.name not in disabled and it.name not in DEFERRED_ACCESS_TOOLS
        ]
        tools = list(filter(set(enabled).intersection(*lists).__contains__, asked[0] if asked else enabled))
        is_scoped = self.scoped_helpers or any(it.depth and it.toolsets is not None for it in selections)
        catalog_tools = DEFERRED_ACCESS_TOOLS if sources or (self.always_bridged and tools) else ()
        in_programs = [*(tools if is_scoped else enabled), *catalog_tools * self.bridged_programs]
        helpers = [it.name for it in self.tools if it.helper and it.name in in_programs]
        lacking = [it.name for it in self.tools if not it.is_available and it.name in (*tools, *helpers)]
        return Scope(
            tuple(name for name in (*tools, *catalog_tools) if name not in lacking),
            tuple(name for name in helpers if name not in lacking),
            tuple(lacking),
            sources,
            lists,
            disabled,
            any(it.plan_mode for it in selections),
        )

    def _requested_tools(self, selection: Selection, selections: Sequence[Selection]) -> list[str]:
        additional = selection.additional_tools
        if selection.is_resumed:  # it can keep those of the first opening, and add none
            first = [it for it in selections if it.depth == selection.depth and not it.is_resumed]
            additional = [name for name in additional if any(name in it.additional_tools for it in first)]
        return list(dict.fromkeys([*expand_toolsets(selection.toolsets or [], self.toolsets), *additional]))
