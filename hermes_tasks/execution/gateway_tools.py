"""Gateway tools, from the worker: their shelves, and the wait while a gateway runs one."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hermes_tasks.catalog.registry import ToolRegistry
from hermes_tasks.catalog.tool import Arguments
from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import parse_if_small
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.listing import GATEWAY
from hermes_tasks.model.reasons import CHECK_BEFORE_RETRY, call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.plugin.function_tool import decode_outcome
from hermes_tasks.store import gateway_tools
from hermes_tasks.store.calls import ClaimedSession
from hermes_tasks.store.connection import Store, retry_while_unavailable
from hermes_tasks.store.gateway_tools import GatewayCallProgress
from hermes_tasks.tools.context import ToolContext

LOOK_SECONDS = {"offered": 0.25, "taken": 1}
"""An outcome wakes its waiter. These are for an offer that was missed, and for a gateway that has gone."""
MOST_SHELVES = 256
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Supply:
    registry: ToolRegistry[Any] | None
    origin = GATEWAY
    problem = None
    needs_credentials = False

    def wait_for_registry(self, cancel_scope: CancelScope, timeout: float = 0) -> ToolRegistry[Any] | None:
        return self.registry

    def unavailable_error(self) -> CallFailedError:
        return _gone(started=False)


class GatewayToolProxy:
    def __init__(self, store: Store, active_calls: ActiveCalls, lease: Callable[[], str]) -> None:
        self._store = store
        self._active_calls = active_calls
        self._lease = lease
        self._shelves: dict[str, ToolRegistry[Any]] = {}
        """By digest, since many sessions have the same tools. The last one used comes last."""
        self._lock = threading.Lock()

    def providers(self, session: ClaimedSession) -> list[_Supply]:
        if not (digest := session.gateway_tools):
            return []
        if (registry := self._shelves.get(digest)) is None:
            try:
                digest, listings = gateway_tools.get_tools(self._store, session.key)
            except BrokerUnavailableError:
                return [_Supply(None)]
            registry = self._shelves.get(digest) or ToolRegistry(GATEWAY, "", listings, self._run)
            for name, reason in registry.refused.items():
                logger.warning("The gateway's tool %s is refused. %s", name, reason)
        with self._lock:
            self._shelves[digest] = self._shelves.pop(digest, registry)
            if len(self._shelves) > MOST_SHELVES:
                del self._shelves[next(iter(self._shelves))]
        return [_Supply(registry)]

    def _run(self, name: str, _identity: str, context: ToolContext, arguments: Arguments) -> Any:
        woken = threading.Event()
        with (
            context.cancel_scope.child(context.profile.tools.gateway_timeout) as limit,
            limit.on_cancel(lambda _: woken.set()),
            limit.aside(),
            self._active_calls.awaiting_answer(context.id, woken),
        ):
            with reserve(3 * arguments["json"].size, limit):
                progress = self._step(context.id, name, arguments["json"].read())
            heard, give_up_at = None, time.monotonic() + TIMINGS.outage_timeout
            while progress is None or progress.state in LOOK_SECONDS:
                if progress is not None and progress != heard:
                    give_up_at = time.monotonic() + TIMINGS.gateway_silence_timeout
                elif progress is None and heard is not None:  # it is Redis that is silent
                    give_up_at = time.monotonic() + TIMINGS.outage_timeout
                heard = progress
                woken.wait(min(LOOK_SECONDS[progress.state] if progress else 1, limit.remaining() or 0))
                woken.clear()
                withdraws = bool(limit.reason) or time.monotonic() >= give_up_at
                progress = self._step(context.id, withdraws=withdraws) or (
                    GatewayCallProgress("lost") if withdraws else None
                )
            if progress.state == "done":
                return parse_if_small(self._outcome(context, progress), decode_outcome)
            started = progress.state != "withdrawn"
            if progress.state != "lost" and time.monotonic() < give_up_at and not limit.reason:
                limit.cancel(context.cancel_scope.reason or "requested")  # Redis has heard of a cancel first
            raise call_error(limit.reason, started=started) if limit.reason else _gone(started=started)

    def _outcome(self, context: ToolContext, progress: GatewayCallProgress) -> Payload:
        if progress.outcome:
            return Payload(progress.outcome.encode())

        def fetch() -> Payload:
            with reserve(3 * progress.outcome_bytes, context.cancel_scope):
                return gateway_tools.fetch_outcome(self._store, context.id)

        try:
            outcome = retry_while_unavailable(fetch, lambda: not context.cancel_scope.reason)
        except (BrokerUnavailableError, CallFailedError):
            outcome = Payload()
        if not outcome.size:
            raise call_error(reason) if (reason := context.cancel_scope.reason) else _gone(started=True)
        return outcome

    def _step(self, call_id: str, *new: Any, withdraws: bool = False) -> GatewayCallProgress | None:
        try:
            return gateway_tools.advance_call(self._store, call_id, self._lease(), *new, withdraws=withdraws)
        except BrokerUnavailableError:
            return None


def _gone(*, started: bool) -> CallFailedError:
    message = (
        f"The gateway was lost while it ran the tool, which is not sent again. {CHECK_BEFORE_RETRY}"
        if started
        else "The gateway that has this tool is gone, so nothing was run."
    )
    return CallFailedError("tool_unavailable", message, started=started)
