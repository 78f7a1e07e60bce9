"""The worker's side of gateway tools, which run in the gateway's process.

The worker stores a gateway call in Redis, and waits while the gateway's client claims it, runs the tool and
stores the outcome.
"""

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

MAX_CACHED_REGISTRIES = 256
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _GatewayToolProvider:
    """The `ToolProvider` of a session's gateway tools. It has no registry if Redis could not be read."""

    registry: ToolRegistry[Any] | None
    origin = GATEWAY
    problem = None
    needs_credentials = False

    def wait_for_registry(self, cancel_scope: CancelScope, timeout: float = 0) -> ToolRegistry[Any] | None:
        return self.registry

    def unavailable_error(self) -> CallFailedError:
        return _gateway_gone_error(started=False)


class GatewayToolProxy:
    """Presents sessions' gateway tools to the catalog, and forwards their calls to the gateway."""

    def __init__(self, store: Store, active_calls: ActiveCalls, get_lease_id: Callable[[], str]) -> None:
        self._store = store
        self._active_calls = active_calls
        self._get_lease_id = get_lease_id
        self._registries: dict[str, ToolRegistry[Any]] = {}
        """An LRU cache, by the digest of the tools' listings, because many sessions have the same tools."""
        self._lock = threading.Lock()

    def get_providers(self, session: ClaimedSession) -> list[_GatewayToolProvider]:
        """Return one provider if the session has gateway tools, and otherwise none."""
        if not (digest := session.gateway_tools):
            return []
        if (registry := self._registries.get(digest)) is None:
            try:
                digest, listings = gateway_tools.get_tools(self._store, session.key)
            except BrokerUnavailableError:
                return [_GatewayToolProvider(None)]
            registry = self._registries.get(digest) or ToolRegistry(GATEWAY, "", listings, self._call_tool)
            for name, reason in registry.refused.items():
                logger.warning("The gateway's tool %s is refused. %s", name, reason)
        with self._lock:
            self._registries[digest] = self._registries.pop(digest, registry)
            if len(self._registries) > MAX_CACHED_REGISTRIES:
                del self._registries[next(iter(self._registries))]
        return [_GatewayToolProvider(registry)]

    def _call_tool(self, name: str, _identity: str, context: ToolContext, arguments: Arguments) -> Any:
        woken = threading.Event()
        with (
            context.cancel_scope.child(context.profile.tools.gateway_timeout) as cancel_scope,
            cancel_scope.on_cancel(lambda _: woken.set()),
            context.suspension.suspended(),
            self._active_calls.wake_on_answer(context.id, woken),
        ):
            with reserve(3 * arguments["json"].size, cancel_scope):
                progress = self._advance(context.id, name, arguments["json"].read())
            progress, has_timed_out = self._wait(context.id, progress, woken, cancel_scope)
            if progress.state == "done":
                return parse_if_small(self._get_outcome(context, progress), decode_outcome)
            if progress.state != "lost" and not has_timed_out and not cancel_scope.reason:
                # Redis has withdrawn the gateway call for a cancellation that has not arrived here yet.
                cancel_scope.cancel(context.cancel_scope.reason or "requested")
            raise _no_outcome_error(cancel_scope, started=progress.state != "withdrawn")

    def _wait(
        self,
        call_id: str,
        progress: GatewayCallProgress | None,
        woken: threading.Event,
        cancel_scope: CancelScope,
    ) -> tuple[GatewayCallProgress, bool]:
        """Poll until the gateway call ends. Return its last state, and whether silence made it time out."""
        previous = None
        deadline = time.monotonic() + TIMINGS.outage_timeout
        while progress is None or progress.state in ("offered", "taken"):
            if progress is not None and progress != previous:  # a new state, or a gateway's heartbeat
                deadline = time.monotonic() + TIMINGS.gateway_silence_timeout
            elif progress is None and previous is not None:  # Redis has just become unavailable
                deadline = time.monotonic() + TIMINGS.outage_timeout
            previous = progress
            # An outcome wakes this thread at once. Polling repeats an offer that the gateway has missed, and
            # notices a gateway that has gone.
            is_offered = progress is not None and progress.state == "offered"
            interval = TIMINGS.gateway_offer_interval if is_offered else TIMINGS.gateway_heartbeat_interval
            woken.wait(min(interval, cancel_scope.remaining() or 0))
            woken.clear()
            withdraw = bool(cancel_scope.reason) or time.monotonic() >= deadline
            progress = self._advance(call_id, withdraw=withdraw)
            if progress is None and withdraw:
                progress = GatewayCallProgress("lost")
        return progress, time.monotonic() >= deadline

    def _advance(
        self, call_id: str, tool: str = "", arguments: bytes = b"", *, withdraw: bool = False
    ) -> GatewayCallProgress | None:
        """Create, poll or withdraw a gateway call. Return None if Redis is unavailable."""
        try:
            return gateway_tools.advance_call(
                self._store, call_id, self._get_lease_id(), tool, arguments, withdraw=withdraw
            )
        except BrokerUnavailableError:
            return None

    def _get_outcome(self, context: ToolContext, progress: GatewayCallProgress) -> Payload:
        """Return the outcome. A small one came with `progress`, and a large one is fetched."""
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
            raise _no_outcome_error(context.cancel_scope, started=True)
        return outcome


def _no_outcome_error(cancel_scope: CancelScope, *, started: bool) -> CallFailedError:
    if reason := cancel_scope.reason:
        return call_error(reason, started=started)
    return _gateway_gone_error(started=started)


def _gateway_gone_error(*, started: bool) -> CallFailedError:
    if started:
        message = f"The gateway was lost while it ran the tool, which is not sent again. {CHECK_BEFORE_RETRY}"
    else:
        message = "The gateway that has this tool is gone, so nothing was run."
    return CallFailedError("tool_unavailable", message, started=started)
