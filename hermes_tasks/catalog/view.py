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

START_TIMEOUT = 30
"""How long after its start a source is still waited for by a search."""
RESTART_TIMEOUT = 5
MAX_SUGGESTIONS = 3


class ToolProvider(Protocol):
    @property
    def origin(self) -> Origin: ...

    @property
    def registry(self) -> ToolRegistry[Any] | None: ...

    @property
    def problem(self) -> str | None: ...

    @property
    def needs_credentials(self) -> bool: ...

    def wait_for_registry(
        self, cancel_scope: CancelScope, timeout: float = ...
    ) -> ToolRegistry[Any] | None: ...

    def unavailable_error(self) -> CallFailedError: ...


class CatalogView:
    def __init__(self, providers: Sequence[ToolProvider], scope: Scope, cancel_scope: CancelScope) -> None:
        self.skipped: list[ToolProvider] = []
        """Those that the last search had to leave out."""
        self._providers = [it for it in providers if it.origin in scope.sources]
        self._scope = scope
        self._cancel_scope = cancel_scope

    def find(self, name: str) -> Tool[Any] | None:
        """Raises if its source is down. A source that is still starting holds up no other's tool."""
        is_listed = any(it.registry is not None and name in it.registry.tools for it in self._providers)
        down = None
        for provider in self._providers:
            origin = provider.origin
            if not (may_provide(origin, name) and self._scope.filter_in_scope(origin, [name])):
                continue
            is_likely = bool(origin.prefix) or (
                provider.registry is not None and name in provider.registry.tools
            )
            registry = provider.wait_for_registry(
                self._cancel_scope, math.inf if is_likely else 0 if is_listed else _start_timeout(provider)
            )
            if registry is not None and name in registry.tools:
                return registry.tools[name]
            if registry is None and provider.registry is not None and name in provider.registry.tools:
                raise provider.unavailable_error()  # and no later source's tool of that name takes its place
            if registry is None and is_likely:
                down = provider
        if down is not None:
            raise down.unavailable_error()
        return None

    def find_in_namespace(self, path: str) -> Tool[Any] | None:
        """`path` is a namespace and a short name, with a dot between."""
        namespace, _, short_name = map(sanitize_name, path.rpartition("."))
        for origin in (it.origin for it in self._providers if it.origin.namespace == namespace):
            if (tool := self.find(origin.prefix + short_name)) and tool.origin == origin:
                return tool
        return None

    def registries(self) -> list[ToolRegistry[Any]]:
        for provider in self._providers:  # so that they start side by side
            provider.wait_for_registry(self._cancel_scope, 0)
        found = {
            it.origin: it.wait_for_registry(self._cancel_scope, _start_timeout(it)) for it in self._providers
        }
        self.skipped = [it for it in self._providers if found[it.origin] is None]
        return list(filter(None, found.values()))

    def counts(self, registries: Sequence[ToolRegistry[Any]]) -> list[int]:
        return [len(names) for names in self._visible(registries)]

    def search(
        self,
        registries: Sequence[ToolRegistry[Any]],
        query: str,
        limit: int,
        embedder: "Embedder | None" = None,
    ) -> list[Tool[Any]]:
        indexes, visible = [it.index for it in registries], list(self._visible(registries))
        hits = search(query, indexes, lambda position, name: name in visible[position], limit, embedder)
        return [registries[position].tools[name] for position, name in hits]

    def suggest_names(self, name: str, built_in: Iterable[str]) -> list[str]:
        """The names that may have been meant."""
        registries, wanted = self.registries(), sanitize_name(name[:200]).lower()
        similar = [it.name for it in self.search(registries, name[:200], 30)]
        spellings = {it.lower(): it for it in built_in}
        for registry, names in zip(registries, self._visible(registries), strict=True):
            prefix = registry.origin.prefix
            spellings |= {form.lower(): it for it in names for form in (it, it.removeprefix(prefix))}
        close, work = [], partial(_close_matches, wanted, list(spellings))
        with suppress(ChildFailedError):
            close = run_in_child(work, self._cancel_scope, "Looking for a name", is_small=True)
        return list(dict.fromkeys([*map(spellings.__getitem__, close), *similar]))[:MAX_SUGGESTIONS]

    def _visible(self, registries: Sequence[ToolRegistry[Any]]) -> Iterator[set[str]]:
        taken: set[str] = set()
        for registry in registries:
            names = self._scope.filter_in_scope(registry.origin, registry.tools) - taken
            taken |= names
            yield names


def _close_matches(wanted: str, spellings: list[str]) -> list[str]:
    def checked() -> Iterator[str]:
        for spelling in spellings:
            checkpoint()
            yield spelling

    return difflib.get_close_matches(wanted, checked(), MAX_SUGGESTIONS, cutoff=0.7)


def _start_timeout(provider: ToolProvider) -> float:
    return RESTART_TIMEOUT if provider.problem else START_TIMEOUT
