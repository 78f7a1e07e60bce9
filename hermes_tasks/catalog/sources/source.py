"""One supervised MCP server or plugin. A call goes to one life of it, and is never sent to the next."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hermes_tasks.catalog.registry import ToolRegistry
from hermes_tasks.catalog.sources.connection import Caller, Maker, Reports, SourceConnection
from hermes_tasks.catalog.tool import Arguments
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.sources import McpServer, SourceSettings
from hermes_tasks.model.listing import Listing, Origin
from hermes_tasks.model.reasons import CHECK_BEFORE_RETRY, call_error, tool_changed_error
from hermes_tasks.model.result import CallFailedError

MOST_RESTARTS = 3
RESTART_WINDOW_SECONDS = 300
RETRY_SECONDS = 2
RECONNECT_SECONDS = 30
"""For a remote server, or a plugin that is not there, while no call asks for it."""
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Life:
    revision: str
    began: float = field(default_factory=time.monotonic)
    link: SourceConnection | None = None
    settled: "Future[None]" = field(default_factory=Future)
    """Done once it has listed its tools, or has ended."""
    calls: int = 0
    is_retired: bool = False


class Source:
    def __init__(self, profile: str, origin: Origin, settings: SourceSettings, maker: Maker) -> None:
        self.origin = origin
        self.settings = settings
        self.shelf: ToolRegistry[Any] | None = None
        """What it last listed."""
        self.problem: str | None = None
        """Why it is down."""
        self.needs_credentials = False
        """Whether that is the problem."""
        self.used_at = time.monotonic()
        self._label = f"The {origin} of the profile '{profile}'"
        self._maker = maker
        self._life: _Life | None = None
        self._revision: str | None = None
        self._restarts: deque[float] = deque([-math.inf] * MOST_RESTARTS, MOST_RESTARTS)
        self._not_before = self._failed_at = -math.inf
        self._queue: set[Future[None]] = set()
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def state(self) -> str:
        if (life := self._life) is None:
            return "down" if self.problem else "idle"
        return "up" if life.settled.done() else "down" if self.problem else "starting"

    def ready(self, cancel_scope: CancelScope, patience: float = math.inf) -> ToolRegistry[Any] | None:
        """Its tools, if it is up or idle. It waits for a start that is at most `patience` seconds old."""
        life = self._wake(is_needed=self.shelf is None or bool(self.problem))
        if life is not None and not life.settled.done():
            with cancel_scope.child(life.began + patience - time.monotonic()) as limit:
                limit.wait(life.settled)
            cancel_scope.raise_if_cancelled()
        return None if self.problem else self.shelf

    def tend(self) -> None:
        """Called every moment, for whatever is due."""
        with self._lock:
            now, settings = time.monotonic(), self.settings
            can_restart = self._maker.is_process and self._revision != ""
            is_due = can_restart or now >= self._failed_at + RECONNECT_SECONDS
            is_wanted = is_due if self.problem else self.shelf is None
            if self._life is None and is_wanted and settings.scope == "profile" and now >= self._not_before:
                self._failed_at = now
                self._wake(is_needed=True)
            if (life := self._life) is None:
                return
            if not life.settled.done():
                if now - life.began > settings.connect_timeout:
                    self._fail(life, f"It did not list its tools within {settings.connect_timeout:g} s.")
            elif now - life.began > (settings.max_lifetime_seconds or math.inf) or self.is_idle_for(
                settings.idle_timeout_seconds or math.inf
            ):
                self._retire(life)

    def is_idle_for(self, seconds: float) -> bool:
        life = self._life
        is_busy = life is not None and (life.calls or not life.settled.done())
        return not is_busy and time.monotonic() - self.used_at > seconds

    def close(self) -> None:
        with self._lock:
            self._is_closed, self.shelf = True, None
            if self._life is not None:
                self._retire(self._life)

    def unavailable(self) -> CallFailedError:
        # The cause may hold something of the worker's.
        state = "needs credentials" if self.needs_credentials else "is down"
        message = (
            f"The {self.origin} {state}, so nothing was run. `hermes-tasks status` shows an operator why."
        )
        return CallFailedError("tool_unavailable", message, started=False)

    def _run(self, name: str, identity: str, context: Caller, arguments: Arguments) -> Any:
        with (
            self._in_turn(context.cancel_scope),
            self._entered(identity, context.cancel_scope) as link,
            context.cancel_scope.child(self.settings.timeout) as limit,
        ):
            context.cancel_scope.raise_if_cancelled()
            try:
                return link.call(name, context, arguments["json"], limit)
            except InterruptedError:
                raise call_error(limit.reason or "requested") from None
            except ConnectionError:
                message = (
                    f"The {self.origin} failed during the call, which is not sent again. {CHECK_BEFORE_RETRY}"
                )
                raise CallFailedError("tool_unavailable", message, started=True) from None

    @contextmanager
    def _in_turn(self, cancel_scope: CancelScope) -> Iterator[None]:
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
    def _entered(self, identity: str, cancel_scope: CancelScope) -> Iterator[SourceConnection]:
        while True:
            if (life := self._wake(is_needed=True)) is not None:
                cancel_scope.wait(life.settled)
            cancel_scope.raise_if_cancelled()
            with self._lock:
                if life is not None and life.is_retired and not self.problem:
                    continue
                if life is None or life is not self._life or life.link is None:
                    raise tool_changed_error(started=False) if self._is_closed else self.unavailable()
                if self.shelf is None or identity not in self.shelf.identities:
                    raise tool_changed_error(started=False)
                life.calls += 1
                break
        try:
            yield life.link
        finally:
            with self._lock:
                life.calls -= 1
                self.used_at = time.monotonic()
                if life.is_retired and not life.calls:
                    life.link.close(at_once=False)

    def _wake(self, *, is_needed: bool) -> _Life | None:
        try:
            revision, missing = self._maker.revision(), None
        except OSError as error:
            revision, missing = "", str(error)
        with self._lock:
            if is_new := revision != self._revision:  # new code has not failed yet
                if self._life is not None:
                    self._retire(self._life)
                self._revision, self.shelf, self.problem = revision, None, missing
                self._restarts.extend([-math.inf] * MOST_RESTARTS)
                self._not_before = -math.inf
                if missing:
                    logger.error("%s is down. %s", self._label, missing)
            is_allowed = not (missing or self._is_closed) and time.monotonic() >= self._not_before
            if self._life is None and (is_needed or is_new) and is_allowed:
                self._begin(_Life(revision))
            return self._life

    def _begin(self, life: _Life) -> None:
        if self.problem:
            self._restarts.append(life.began)
        self._life = life
        reports = Reports(
            listed=partial(self._listed, life),
            failed=partial(self._fail, life),
            unauthorized=partial(self._fail, life, needs_credentials=True),
            replace=partial(self._replace, life),
        )
        try:
            life.link = self._maker.open(self._label, reports)
        except (OSError, ValueError) as error:
            self._fail(life, f"It cannot be started: {error}")

    def _listed(self, life: _Life, listings: list[Listing], refused: Mapping[str, str]) -> None:
        shelf: ToolRegistry[Any] = ToolRegistry(self.origin, life.revision, listings, self._run, refused)
        with self._lock:
            if life is self._life:
                for name in sorted(shelf.refused.keys() - (self.shelf.refused if self.shelf else ()))[:100]:
                    logger.warning("%s: the tool %s is refused. %s", self._label, name, shelf.refused[name])
                self.shelf, self.problem, self.used_at = shelf, None, time.monotonic()
                self.needs_credentials = False
                _settle(life)

    def _fail(self, life: _Life, reason: str, *, needs_credentials: bool = False) -> None:
        with self._lock:
            if life is self._life:
                self._life, self._failed_at = None, time.monotonic()
                self._not_before = self._failed_at + (0 if life.settled.done() else RETRY_SECONDS)
                window_ends = self._restarts[0] + RESTART_WINDOW_SECONDS
                if self._maker.is_process and window_ends > self._not_before:
                    self._not_before = window_ends
                    reason += f" It has had its {MOST_RESTARTS} restarts for these five minutes."
                if reason != self.problem:
                    state = "cannot be used" if needs_credentials else "is down"
                    logger.error("%s %s. %s", self._label, state, reason)
                self.problem, self.needs_credentials = reason, needs_credentials
                _settle(life)
            if life.link is not None:
                life.link.close(at_once=True)

    def _replace(self, life: _Life) -> None:
        self._retire(life)
        self._wake(is_needed=True)

    def _retire(self, life: _Life) -> None:
        with self._lock:
            life.is_retired = True
            if life is self._life:
                self._life = None
            if life.link is not None and not life.calls:
                life.link.close(at_once=False)
            _settle(life)


def _settle(life: _Life) -> None:
    if not life.settled.done():
        life.settled.set_result(None)
