"""The deferred tools as one session sees them. What is out of its scope does not exist here."""

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from hermes_tasks.catalog.registry import ToolRegistry
from hermes_tasks.catalog.search.index import search
from hermes_tasks.catalog.tool import Tool
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.model.listing import Origin, sanitize_name
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.inline import checkpoint
from hermes_tasks.offload.jobs import ChildFailedError, run_in_child
from hermes_tasks.toolsets.scope import Scope, may_provide

if TYPE_CHECKING:
    from hermes_tasks.catalog.search.semantic import Embedder

START_SECONDS = 30
"""How long after its start a source is still waited for by a search."""
RESTART_SECONDS = 5
MOST_SUGGESTIONS = 3


class ToolProvider(Protocol):
    @property
    def origin(self) -> Origin: ...

    @property
    def shelf(self) -> ToolRegistry[Any] | None: ...

    @property
    def problem(self) -> str | None: ...

    @property
    def needs_credentials(self) -> bool: ...

    def ready(self, cancel_scope: CancelScope, patience: float = ...) -> ToolRegistry[Any] | None: ...

    def unavailable(self) -> CallFailedError: ...


class View:
    def __init__(self, supplies: Sequence[ToolProvider], scope: Scope, cancel_scope: CancelScope) -> None:
        self.down: list[ToolProvider] = []
        """Those that the last search had to leave out."""
        self._supplies = [it for it in supplies if it.origin in scope.sources]
        self._scope = scope
        self._cancel_scope = cancel_scope

    def find(self, name: str) -> Tool[Any] | None:
        """Raises if its source is down. A source that is still starting holds up no other's tool."""
        is_listed = any(it.shelf is not None and name in it.shelf.tools for it in self._supplies)
        down = None
        for supply in self._supplies:
            origin = supply.origin
            if not (may_provide(origin, name) and self._scope.filter_in_scope(origin, [name])):
                continue
            is_likely = bool(origin.prefix) or (supply.shelf is not None and name in supply.shelf.tools)
            shelf = supply.ready(
                self._cancel_scope, math.inf if is_likely else 0 if is_listed else _patience(supply)
            )
            if shelf is not None and name in shelf.tools:
                return shelf.tools[name]
            if shelf is None and supply.shelf is not None and name in supply.shelf.tools:
                raise supply.unavailable()  # and no later source's tool of that name takes its place
            if shelf is None and is_likely:
                down = supply
        if down is not None:
            raise down.unavailable()
        return None

    def find_in_namespace(self, path: str) -> Tool[Any] | None:
        """`path` is a namespace and a short name, with a dot between."""
        namespace, _, short_name = map(sanitize_name, path.rpartition("."))
        for origin in (it.origin for it in self._supplies if it.origin.namespace == namespace):
            if (tool := self.find(origin.prefix + short_name)) and tool.origin == origin:
                return tool
        return None

    def shelves(self) -> list[ToolRegistry[Any]]:
        for supply in self._supplies:  # so that they start side by side
            supply.ready(self._cancel_scope, 0)
        found = {it.origin: it.ready(self._cancel_scope, _patience(it)) for it in self._supplies}
        self.down = [it for it in self._supplies if found[it.origin] is None]
        return list(filter(None, found.values()))

    def counts(self, shelves: Sequence[ToolRegistry[Any]]) -> list[int]:
        return [len(names) for names in self._visible(shelves)]

    def search(
        self, shelves: Sequence[ToolRegistry[Any]], query: str, limit: int, embedder: "Embedder | None" = None
    ) -> list[Tool[Any]]:
        indexes, visible = [it.index for it in shelves], list(self._visible(shelves))
        hits = search(query, indexes, lambda place, name: name in visible[place], limit, embedder)
        return [shelves[place].tools[name] for place, name in hits]

    def near(self, name: str, built_in: Iterable[str]) -> list[str]:
        """The names that may have been meant."""
        shelves, wanted = self.shelves(), sanitize_name(name[:200]).lower()
        alike = [it.name for it in self.search(shelves, name[:200], 30)]
        spellings = {it.lower(): it for it in built_in}
        for shelf, names in zip(shelves, self._visible(shelves), strict=True):
            prefix = shelf.origin.prefix
            spellings |= {form.lower(): it for it in names for form in (it, it.removeprefix(prefix))}
        close, work = [], partial(_close_matches, wanted, list(spellings))
        with suppress(ChildFailedError):
            close = run_in_child(work, self._cancel_scope, "Looking for a name", is_small=True)
        return list(dict.fromkeys([*map(spellings.__getitem__, close), *alike]))[:MOST_SUGGESTIONS]

    def _visible(self, shelves: Sequence[ToolRegistry[Any]]) -> Iterator[set[str]]:
        taken: set[str] = set()
        for shelf in shelves:
            names = self._scope.filter_in_scope(shelf.origin, shelf.tools) - taken
            taken |= names
            yield names


def _close_matches(wanted: str, spellings: list[str]) -> list[str]:
    def checked() -> Iterator[str]:
        for spelling in spellings:
            checkpoint()
            yield spelling

    return difflib.get_close_matches(wanted, checked(), MOST_SUGGESTIONS, cutoff=0.7)


def _patience(supply: ToolProvider) -> float:
    return RESTART_SECONDS if supply.problem else START_SECONDS
