"""Looks up and searches the deferred tools that are in one session's scope."""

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
"""Seconds from a source's start during which a search waits for it to list its tools."""
RESTART_TIMEOUT = 5
"""The same for a source that has already failed, and is likely to fail again."""
MAX_SUGGESTIONS = 3


class ToolProvider(Protocol):
    """Something that has deferred tools: a `Source`, or the gateway that opened the session."""

    @property
    def origin(self) -> Origin: ...

    @property
    def registry(self) -> ToolRegistry[Any] | None:
        """The tools that it last listed, even if it is down now."""

    @property
    def problem(self) -> str | None:
        """Why it is down, or None."""

    @property
    def needs_credentials(self) -> bool: ...

    def wait_for_registry(self, cancel_scope: CancelScope, timeout: float = ...) -> ToolRegistry[Any] | None:
        """Return its tools, or None if it is down or still starting `timeout` seconds after its start."""

    def unavailable_error(self) -> CallFailedError: ...


class CatalogView:
    """The deferred tools of several providers, filtered by a session's scope.

    A tool that is out of scope looks as if it did not exist. If two providers have a tool of the same name,
    the earlier provider's is used.
    """

    def __init__(self, providers: Sequence[ToolProvider], scope: Scope, cancel_scope: CancelScope) -> None:
        self.skipped: list[ToolProvider] = []
        """The providers that `registries` last left out, because they were down or still starting."""
        self._providers = [it for it in providers if it.origin in scope.sources]
        self._scope = scope
        self._cancel_scope = cancel_scope

    def find(self, name: str) -> Tool[Any] | None:
        """Return the named tool, or None. Raise `CallFailedError` if its provider is down."""
        is_listed_anywhere = any(_has_listed(it, name) for it in self._providers)
        down = None
        for provider in self._providers:
            origin = provider.origin
            if not (may_provide(origin, name) and self._scope.filter_in_scope(origin, [name])):
                continue
            # An MCP server's prefix identifies its tools even before it has listed them.
            is_likely_owner = bool(origin.prefix) or _has_listed(provider, name)
            if is_likely_owner:
                timeout = math.inf
            elif is_listed_anywhere:
                timeout = 0  # a provider that is still starting must not delay another provider's tool
            else:
                timeout = _start_timeout(provider)
            registry = provider.wait_for_registry(self._cancel_scope, timeout)
            if registry is not None and name in registry.tools:
                return registry.tools[name]
            if registry is None and _has_listed(provider, name):
                # Do not fall back to a later provider's tool of the same name.
                raise provider.unavailable_error()
            if registry is None and is_likely_owner:
                down = provider
        if down is not None:
            raise down.unavailable_error()
        return None

    def find_in_namespace(self, path: str) -> Tool[Any] | None:
        """Return the tool at `namespace.short_name`, which is how `run_code` programs name it."""
        namespace, _, short_name = map(sanitize_name, path.rpartition("."))
        for origin in (it.origin for it in self._providers if it.origin.namespace == namespace):
            if (tool := self.find(origin.prefix + short_name)) and tool.origin == origin:
                return tool
        return None

    def registries(self) -> list[ToolRegistry[Any]]:
        """Return the registries of the providers that are up, and record the others in `skipped`."""
        # Start them all before waiting for any, so that they start in parallel.
        for provider in self._providers:
            provider.wait_for_registry(self._cancel_scope, 0)
        found = {
            it.origin: it.wait_for_registry(self._cancel_scope, _start_timeout(it)) for it in self._providers
        }
        self.skipped = [it for it in self._providers if found[it.origin] is None]
        return list(filter(None, found.values()))

    def counts(self, registries: Sequence[ToolRegistry[Any]]) -> list[int]:
        """Return the number of visible tools in each registry."""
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
        """Return the names that an unknown `name` may have meant: close spellings first, then search hits."""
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
        """Yield, for each registry, the names that are in scope and not taken by an earlier registry."""
        taken: set[str] = set()
        for registry in registries:
            names = self._scope.filter_in_scope(registry.origin, registry.tools) - taken
            taken |= names
            yield names


def _has_listed(provider: ToolProvider, name: str) -> bool:
    return provider.registry is not None and name in provider.registry.tools


def _close_matches(wanted: str, spellings: list[str]) -> list[str]:
    def with_checkpoints() -> Iterator[str]:
        for spelling in spellings:
            checkpoint()
            yield spelling

    return difflib.get_close_matches(wanted, with_checkpoints(), MAX_SUGGESTIONS, cutoff=0.7)


def _start_timeout(provider: ToolProvider) -> float:
    return RESTART_TIMEOUT if provider.problem else START_TIMEOUT
