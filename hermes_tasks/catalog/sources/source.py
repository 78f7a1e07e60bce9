"""Supervises one MCP server or plugin."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hermes_tasks.catalog.registry import ToolRegistry
from hermes_tasks.catalog.sources.connection import CallInfo, ConnectionCallbacks, Connector, SourceConnection
from hermes_tasks.catalog.sources.restarts import MAX_RESTARTS, RestartLimiter
from hermes_tasks.catalog.tool import Arguments
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.sources import McpServer, SourceSettings
from hermes_tasks.model.listing import Listing, Origin
from hermes_tasks.model.reasons import CHECK_BEFORE_RETRY, call_error, tool_changed_error
from hermes_tasks.model.result import CallFailedError

RECONNECT_INTERVAL = 30
"""Seconds between retries of a remote server or a missing plugin, while no call needs it."""
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Generation:
    """One connection of a source, from its start until it fails or is retired. A restart makes a new one."""

    revision: str
    started_at: float = field(default_factory=time.monotonic)
    connection: SourceConnection | None = None
    startup: "Future[None]" = field(default_factory=Future)
    """Done once the connection has listed its tools, or has ended."""
    calls: int = 0
    """The number of running calls."""
    is_retired: bool = False
    """A retired generation takes no new calls, and is closed when its last call ends."""


class Source:
    """An MCP server or plugin that is started on demand, restarted on failure and stopped when idle.

    A call goes to one generation of the source. It is never retried on the next, because it may already have
    had its effect.
    """

    def __init__(self, profile: str, origin: Origin, settings: SourceSettings, connector: Connector) -> None:
        self.origin = origin
        self.settings = settings
        self.registry: ToolRegistry[Any] | None = None
        """The tools that the source last listed. They are kept while it is idle or down."""
        self.problem: str | None = None
        """Why the source is down, or None."""
        self.needs_credentials = False
        """Whether the problem is missing or rejected credentials."""
        self.used_at = time.monotonic()
        self._label = f"The {origin} of the profile '{profile}'"
        self._connector = connector
        self._generation: _Generation | None = None
        self._revision: str | None = None
        """The connector's revision when it was last checked. It is empty if the code is missing."""
        self._restarts = RestartLimiter(is_process=connector.is_process)
        self._failed_at = -math.inf
        self._queue: set[Future[None]] = set()
        """A future for each unfinished call, if the server takes only one call at a time."""
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def state(self) -> str:
        generation = self._generation
        if generation is not None and generation.startup.done():
            return "up"
        if self.problem:
            return "down"
        return "idle" if generation is None else "starting"

    def wait_for_registry(
        self, cancel_scope: CancelScope, timeout: float = math.inf
    ) -> ToolRegistry[Any] | None:
        """Return the source's tools, starting it if they are not known. Return None if it is down.

        Wait until at most `timeout` seconds after the start began, which may have been before this call.
        """
        generation = self._ensure_started(is_needed=self.registry is None or bool(self.problem))
        if generation is not None and not generation.startup.done():
            with cancel_scope.child(generation.started_at + timeout - time.monotonic()) as timeout_scope:
                timeout_scope.wait(generation.startup)
            cancel_scope.raise_if_cancelled()
        return None if self.problem else self.registry

    def supervise(self) -> None:
        """Start, time out or retire the connection if that is due. `SourceManager` calls this regularly."""
        with self._lock:
            now, settings = time.monotonic(), self.settings
            if self._generation is None and self._is_start_due(now):
                self._failed_at = now
                self._ensure_started(is_needed=True)
            if (generation := self._generation) is None:
                return
            age = now - generation.started_at
            max_age = settings.max_lifetime_seconds or math.inf
            if not generation.startup.done():
                if age > settings.connect_timeout:
                    reason = f"It did not list its tools within {settings.connect_timeout:g} s."
                    self._on_failed(generation, reason)
            elif age > max_age or self.is_idle_for(settings.idle_timeout_seconds or math.inf):
                self._retire(generation)

    def _is_start_due(self, now: float) -> bool:
        """Return whether to start the source although no call needs it."""
        if self.settings.scope != "profile" or not self._restarts.may_start(now):
            return False
        if not self.problem:
            return self.registry is None
        can_restart = self._connector.is_process and self._revision != ""
        return can_restart or now >= self._failed_at + RECONNECT_INTERVAL

    def is_idle_for(self, seconds: float) -> bool:
        generation = self._generation
        is_busy = generation is not None and (generation.calls or not generation.startup.done())
        return not is_busy and time.monotonic() - self.used_at > seconds

    def close(self) -> None:
        with self._lock:
            self._is_closed, self.registry = True, None
            if self._generation is not None:
                self._retire(self._generation)

    def unavailable_error(self) -> CallFailedError:
        # The model is not told the cause, which may reveal the worker's paths or secrets.
        state = "needs credentials" if self.needs_credentials else "is down"
        message = (
            f"The {self.origin} {state}, so nothing was run. `hermes-tasks status` shows an operator why."
        )
        return CallFailedError("tool_unavailable", message, started=False)

    def _run(self, name: str, identity: str, context: CallInfo, arguments: Arguments) -> Any:
        """Run a call. This is the `run` function of every tool in the source's registry."""
        with (
            self._wait_for_earlier_calls(context.cancel_scope),
            self._use_connection(identity, context.cancel_scope) as connection,
            context.cancel_scope.child(self.settings.timeout) as timeout_scope,
        ):
            context.cancel_scope.raise_if_cancelled()
            try:
                return connection.call(name, context, arguments["json"], timeout_scope)
            except InterruptedError:
                raise call_error(timeout_scope.reason or "requested") from None
            except ConnectionError:
                message = (
                    f"The {self.origin} failed during the call, which is not sent again. {CHECK_BEFORE_RETRY}"
                )
                raise CallFailedError("tool_unavailable", message, started=True) from None

    @contextmanager
    def _wait_for_earlier_calls(self, cancel_scope: CancelScope) -> Iterator[None]:
        """Run calls one at a time, in order, on an MCP server that does not support parallel calls."""
        own: Future[None] = Future()
        with self._lock:
            ahead = list(self._queue)
            if isinstance(self.settings, McpServer) and not self.settings.supports_parallel_tool_calls:
                self._queue.add(own)
        try:
            cancel_scope.wait(*ahead)
            yield
        finally:
            with self._lock:
                self._queue.discard(own)
            own.set_result(None)

    @contextmanager
    def _use_connection(self, identity: str, cancel_scope: CancelScope) -> Iterator[SourceConnection]:
        """Yield a started connection, and keep it from being closed as retired until the call ends.

        Raise `CallFailedError` if the source is down, or no longer has a tool with this identity.
        """
        while True:
            if (generation := self._ensure_started(is_needed=True)) is not None:
                cancel_scope.wait(generation.startup)
            cancel_scope.raise_if_cancelled()
            with self._lock:
                if generation is not None and generation.is_retired and not self.problem:
                    continue
                if generation is None or generation is not self._generation or generation.connection is None:
                    raise tool_changed_error(started=False) if self._is_closed else self.unavailable_error()
                if self.registry is None or identity not in self.registry.identities:
                    raise tool_changed_error(started=False)
                generation.calls += 1
                break
        try:
            yield generation.connection
        finally:
            with self._lock:
                generation.calls -= 1
                self.used_at = time.monotonic()
                if generation.is_retired and not generation.calls:
                    generation.connection.close(force=False)

    def _ensure_started(self, *, is_needed: bool) -> _Generation | None:
        """Return the current generation, starting one if `is_needed` or if the code has changed."""
        try:
            revision, missing = self._connector.revision(), None
        except OSError as error:
            revision, missing = "", str(error)
        with self._lock:
            # New code gets a fresh start: the old code's failures no longer count.
            if is_new := revision != self._revision:
                if self._generation is not None:
                    self._retire(self._generation)
                self._revision, self.registry, self.problem = revision, None, missing
                self._restarts.reset()
                if missing:
                    logger.error("%s is down. %s", self._label, missing)
            is_allowed = not (missing or self._is_closed) and self._restarts.may_start(time.monotonic())
            if self._generation is None and (is_needed or is_new) and is_allowed:
                self._start(_Generation(revision))
            return self._generation

    def _start(self, generation: _Generation) -> None:
        if self.problem:
            self._restarts.record_restart(generation.started_at)
        self._generation = generation
        callbacks = ConnectionCallbacks(
            on_listed=partial(self._on_listed, generation),
            on_failed=partial(self._on_failed, generation),
            on_unauthorized=partial(self._on_failed, generation, needs_credentials=True),
            on_stale=partial(self._on_stale, generation),
        )
        try:
            generation.connection = self._connector.open(self._label, callbacks)
        except (OSError, ValueError) as error:
            self._on_failed(generation, f"It cannot be started: {error}")

    def _on_listed(
        self, generation: _Generation, listings: list[Listing], refused: Mapping[str, str]
    ) -> None:
        registry: ToolRegistry[Any] = ToolRegistry(
            self.origin, generation.revision, listings, self._run, refused
        )
        with self._lock:
            if generation is self._generation:
                for name in sorted(
                    registry.refused.keys() - (self.registry.refused if self.registry else ())
                )[:100]:
                    logger.warning(
                        "%s: the tool %s is refused. %s", self._label, name, registry.refused[name]
                    )
                self.registry, self.problem, self.used_at = registry, None, time.monotonic()
                self.needs_credentials = False
                _end_startup(generation)

    def _on_failed(self, generation: _Generation, reason: str, *, needs_credentials: bool = False) -> None:
        """Close a generation's connection. If it is the current generation, mark the source as down."""
        with self._lock:
            if generation is self._generation:
                self._generation, self._failed_at = None, time.monotonic()
                if self._restarts.record_failure(
                    self._failed_at, during_startup=not generation.startup.done()
                ):
                    reason += f" It has had its {MAX_RESTARTS} restarts for these five minutes."
                if reason != self.problem:
                    state = "cannot be used" if needs_credentials else "is down"
                    logger.error("%s %s. %s", self._label, state, reason)
                self.problem, self.needs_credentials = reason, needs_credentials
                _end_startup(generation)
            if generation.connection is not None:
                generation.connection.close(force=True)

    def _on_stale(self, generation: _Generation) -> None:
        self._retire(generation)
        self._ensure_started(is_needed=True)

    def _retire(self, generation: _Generation) -> None:
        with self._lock:
            generation.is_retired = True
            if generation is self._generation:
                self._generation = None
            if generation.connection is not None and not generation.calls:
                generation.connection.close(force=False)
            _end_startup(generation)


def _end_startup(generation: _Generation) -> None:
    if not generation.startup.done():
        generation.startup.set_result(None)
