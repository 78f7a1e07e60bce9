"""One supervised MCP server or plugin. A call goes to one life of it, and is never sent to the next."""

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
"""For a remote server, or a plugin that is not there, while no call asks for it."""
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Generation:
    revision: str
    started_at: float = field(default_factory=time.monotonic)
    connection: SourceConnection | None = None
    startup: "Future[None]" = field(default_factory=Future)
    """Done once it has listed its tools, or has ended."""
    calls: int = 0
    is_retired: bool = False


class Source:
    def __init__(self, profile: str, origin: Origin, settings: SourceSettings, connector: Connector) -> None:
        self.origin = origin
        self.settings = settings
        self.registry: ToolRegistry[Any] | None = None
        """What it last listed."""
        self.problem: str | None = None
        """Why it is down."""
        self.needs_credentials = False
        """Whether that is the problem."""
        self.used_at = time.monotonic()
        self._label = f"The {origin} of the profile '{profile}'"
        self._connector = connector
        self._generation: _Generation | None = None
        self._revision: str | None = None
        self._restarts = RestartLimiter(is_process=connector.is_process)
        self._failed_at = -math.inf
        self._queue: set[Future[None]] = set()
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def state(self) -> str:
        if (generation := self._generation) is None:
            return "down" if self.problem else "idle"
        return "up" if generation.startup.done() else "down" if self.problem else "starting"

    def wait_for_registry(
        self, cancel_scope: CancelScope, timeout: float = math.inf
    ) -> ToolRegistry[Any] | None:
        """Its tools, if it is up or idle. It waits for a start that is at most `timeout` seconds old."""
        generation = self._ensure_started(is_needed=self.registry is None or bool(self.problem))
        if generation is not None and not generation.startup.done():
            with cancel_scope.child(generation.started_at + timeout - time.monotonic()) as timeout_scope:
                timeout_scope.wait(generation.startup)
            cancel_scope.raise_if_cancelled()
        return None if self.problem else self.registry

    def supervise(self) -> None:
        """Called every moment, for whatever is due."""
        with self._lock:
            now, settings = time.monotonic(), self.settings
            can_restart = self._connector.is_process and self._revision != ""
            is_due = can_restart or now >= self._failed_at + RECONNECT_INTERVAL
            is_wanted = is_due if self.problem else self.registry is None
            if (
                self._generation is None
                and is_wanted
                and settings.scope == "profile"
                and self._restarts.may_start(now)
            ):
                self._failed_at = now
                self._ensure_started(is_needed=True)
            if (generation := self._generation) is None:
                return
            if not generation.startup.done():
                if now - generation.started_at > settings.connect_timeout:
                    self._on_failed(
                        generation, f"It did not list its tools within {settings.connect_timeout:g} s."
                    )
            elif now - generation.started_at > (
                settings.max_lifetime_seconds or math.inf
            ) or self.is_idle_for(settings.idle_timeout_seconds or math.inf):
                self._retire(generation)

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
        # The cause may hold something of the worker's.
        state = "needs credentials" if self.needs_credentials else "is down"
        message = (
            f"The {self.origin} {state}, so nothing was run. `hermes-tasks status` shows an operator why."
        )
        return CallFailedError("tool_unavailable", message, started=False)

    def _run(self, name: str, identity: str, context: CallInfo, arguments: Arguments) -> Any:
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
        try:
            revision, missing = self._connector.revision(), None
        except OSError as error:
            revision, missing = "", str(error)
        with self._lock:
            if is_new := revision != self._revision:  # new code has not failed yet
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
