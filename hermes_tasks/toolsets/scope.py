"""Computes a session's scope, which is the set of tools that it may call.

Workers publish a `ToolManifest` for each profile, and each opening of a session stores a `Selection`. The
`Scope` is what the manifest and all of the selections allow.
"""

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
"""Who made a call: the gateway itself, or a program or plugin as a nested call."""


class Selection(Message):
    """The tools that were requested when a session was opened or resumed."""

    toolsets: list[str] | None = None
    disabled_toolsets: list[str] = []
    additional_tools: list[str] = []
    plan_mode: bool = False
    depth: int = 0
    """How many ancestors the session has."""
    is_resumed: bool = False
    """Whether the session already existed when this selection was made."""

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
        """Build a selection from the arguments of `Client.session`. A single string counts as one name."""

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
        """Raise `ScopeError` if the selection names a toolset or a tool that cannot exist.

        `manifest` is None until a worker has started. The names of MCP servers and plugins are then not
        checked.
        """
        toolsets = manifest.toolsets if manifest else TOOLSETS
        caveat = "" if manifest else " Only the built-in ones are known until a worker has started."
        for name in [*(self.toolsets or []), *self.disabled_toolsets]:
            if name not in toolsets and (manifest or not is_source_toolset(name)):
                raise ScopeError(f"There is no toolset {name!r}. {suggest(name, toolsets)}{caveat}")
        sources = list(manifest.sources) if manifest else []
        if gateway_tools:
            sources.append(GATEWAY)
        for name in self.additional_tools:
            may_exist = not manifest and name.startswith(MCP_PREFIX)
            if not (name in RESERVED_TOOL_NAMES or may_exist or any(may_provide(it, name) for it in sources)):
                raise ScopeError(f"There is no tool {name!r}. {suggest(name, RESERVED_TOOL_NAMES)}{caveat}")

    def with_gateway_tools(self) -> "Selection":
        """Return a selection that also requests the toolset `gateway`."""
        if self.toolsets is None:
            return self
        return self.model_copy(update={"toolsets": [*self.toolsets, GATEWAY.toolset]})


def may_provide(origin: Origin, name: str) -> bool:
    """Return whether a source could have a tool of this name, judging by the name alone."""
    is_possible = name not in RESERVED_TOOL_NAMES and ":" not in name and name.startswith(origin.prefix)
    return is_possible and not (origin.kind == "plugin" and name.startswith(MCP_PREFIX))


class ManifestEntry(Message):
    """One built-in tool in a `ToolManifest`."""

    name: str
    description: str
    parameters: dict[str, Any]
    helper: str | None = None
    """The description of the function by which a Python program calls this tool, if there is one."""
    is_available: bool = True
    is_read_only: bool = False


@dataclass(frozen=True)
class Scope:
    """The tools that a session may call."""

    tools: tuple[str, ...]
    """The built-in tools that a model may call directly."""
    helpers: tuple[str, ...]
    """The built-in tools that the session's Python programs may call."""
    unavailable: tuple[str, ...]
    """The tools that were requested and allowed, but that the profile cannot provide."""
    sources: tuple[Origin, ...]
    """The sources of deferred tools that may have a tool in scope."""
    allowlists: tuple[frozenset[str], ...]
    """One set of names for each selection that names toolsets. A deferred tool must be in all of them."""
    disabled: frozenset[str]
    plan_mode: bool

    def filter_in_scope(self, origin: Origin, names: Iterable[str]) -> set[str]:
        """Return those of a source's tool names that are in scope."""
        if origin not in self.sources:
            return set()
        restrictions = [it for it in self.allowlists if source_wildcard(origin) not in it]
        return set(names).intersection(*restrictions) - self.disabled


class ToolManifest(Message):
    """The tools and toolsets of a profile, as its workers publish them for clients. It holds no secrets."""

    version: int = FORMAT
    tools: list[ManifestEntry]
    toolsets: dict[str, list[str]]
    ceilings: list[Selection]
    """The limits on every session: the profile's own toolsets, and those of the pool's policy."""
    scoped_helpers: bool
    """Whether programs may call only the session's own tools, instead of all that are not disabled."""
    overrides: list[str]
    """The settings that a session may choose for itself, such as `cwd` and `image`."""
    sources: list[Origin] = []
    always_bridged: bool = False
    """Whether sessions get `DEFERRED_ACCESS_TOOLS` even with no source. This name is stored in Redis."""
    bridged_programs: bool = True
    """Whether Python programs may call `DEFERRED_ACCESS_TOOLS`. This name is stored in Redis."""

    def scope(self, selections: Sequence[Selection], gateway_tools: bool) -> Scope:
        """Return the scope that all of the selections and the profile's ceilings allow.

        `selections` has the session's own first, then its ancestors'. The first one that names toolsets
        determines the order of the tools.
        """
        everything = [*selections, *(it.with_gateway_tools() for it in self.ceilings)]
        disabled = frozenset(
            expand_toolsets((name for it in everything for name in it.disabled_toolsets), self.toolsets)
        )
        requested = [self._requested_tools(it, selections) for it in everything if it.toolsets is not None]
        allowlists = tuple(map(frozenset, requested))
        candidates = [*self.sources, GATEWAY] if gateway_tools else self.sources
        sources = tuple(it for it in candidates if _is_source_in_scope(it, allowlists, disabled))

        enabled = [
            it.name for it in self.tools if it.name not in disabled and it.name not in DEFERRED_ACCESS_TOOLS
        ]
        allowed = set(enabled).intersection(*allowlists)
        tools = [name for name in (requested[0] if requested else enabled) if name in allowed]
        access_tools = DEFERRED_ACCESS_TOOLS if sources or (self.always_bridged and tools) else ()

        is_scoped = self.scoped_helpers or any(it.depth and it.toolsets is not None for it in selections)
        in_programs = list(tools if is_scoped else enabled)
        if self.bridged_programs:
            in_programs += access_tools
        helpers = [it.name for it in self.tools if it.helper and it.name in in_programs]

        unavailable = [it.name for it in self.tools if not it.is_available and it.name in (*tools, *helpers)]
        return Scope(
            tools=tuple(name for name in (*tools, *access_tools) if name not in unavailable),
            helpers=tuple(name for name in helpers if name not in unavailable),
            unavailable=tuple(unavailable),
            sources=sources,
            allowlists=allowlists,
            disabled=disabled,
            plan_mode=any(it.plan_mode for it in selections),
        )

    def _requested_tools(self, selection: Selection, selections: Sequence[Selection]) -> list[str]:
        additional = selection.additional_tools
        if selection.is_resumed:  # it may keep the first opening's additional tools, but not add any
            first = [it for it in selections if it.depth == selection.depth and not it.is_resumed]
            additional = [name for name in additional if any(name in it.additional_tools for it in first)]
        return list(dict.fromkeys([*expand_toolsets(selection.toolsets or [], self.toolsets), *additional]))


def _is_source_in_scope(
    origin: Origin, allowlists: Sequence[frozenset[str]], disabled: frozenset[str]
) -> bool:
    wildcard = source_wildcard(origin)
    return wildcard not in disabled and all(
        wildcard in names or any(may_provide(origin, name) for name in names) for names in allowlists
    )
