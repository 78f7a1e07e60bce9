"""One call, from its claim to its stored result."""

import logging
import secrets
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

from hermes_tasks.config.profiles import Config
from hermes_tasks.environments.invocation import Invocation
from hermes_tasks.environments.manager import Environments
from hermes_tasks.environments.replies import Info
from hermes_tasks.model.cancellation import Cancellation
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.model.scope import Offer
from hermes_tasks.store import calls
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import REPLY_SECONDS, RETRY_SECONDS, Store
from hermes_tasks.store.sessions import parse_grants
from hermes_tasks.worker.bounds import within_bounds
from hermes_tasks.worker.gate import Gate, unexpected
from hermes_tasks.worker.lease import Lease
from hermes_tasks.worker.running import RunningCalls

MOVED_NOTICE = "This session's earlier workspace could not be reached. It now has a new, empty one."
GAP_NOTICE = "Some live events were lost while the broker was away. This result is complete."
T = TypeVar("T")
logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        store: Store,
        config: Config,
        offers: dict[str, Offer],
        gate: Gate,
        environments: Environments,
        lease: Lease,
        running: RunningCalls,
    ) -> None:
        self._store = store
        self._config = config
        self._gate = gate
        self._environments = environments
        self._lease = lease
        self._running = running
        self._scope = lru_cache(1024)(lambda profile, grants: offers[profile].scope(parse_grants(grants)))

    def run(self, call_id: str) -> str:
        """Gives the call's final status, or why it was not this worker's to run."""
        # Held from before the claim, because a cancel can follow the claim at once.
        with self._running.holding(call_id) as cancellation:
            if cancellation is None:
                return "duplicate"
            lease, attempt = self._lease.id, secrets.token_hex(8)
            claimed = self._through_outages(partial(calls.claim, self._store, call_id, lease, attempt))
            if not isinstance(claimed, ClaimedCall):
                return claimed or "unclaimed"
            result = self._carry_out(claimed, lease, cancellation)
            result = result.model_copy(update={"worker": self._lease.name})
            self._through_outages(partial(calls.finish, self._store, call_id, lease, result))
            return result.status

    def _carry_out(self, claimed: ClaimedCall, lease: str, cancellation: Cancellation) -> Result:
        if claimed.cancel:
            cancellation.cancel(claimed.cancel)
        if claimed.seconds_left is not None:
            cancellation.limit(claimed.seconds_left, "deadline")
        try:
            call = self._invocation(claimed, lease, cancellation)
            if claimed.operation == "tool":
                return self._gate.run(call, claimed.tool, claimed.arguments)
            if claimed.operation == "close":
                self._environments.close(claimed, call.profile)
                return Result(status="ok")
            info = {"backend": call.profile.terminal.backend, **call.request("info", {}, Info).model_dump()}
            return within_bounds(Result(status="ok", value=info), call)
        except CallFailedError as error:
            return error.result()
        except Exception as error:
            return unexpected(claimed.id, error).result()

    def _invocation(self, claimed: ClaimedCall, lease: str, cancellation: Cancellation) -> Invocation:
        profile = self._config.profiles[claimed.profile]
        notices = [MOVED_NOTICE] if claimed.session.moved else []
        quiet_until = 0.0

        def emit(kind: str, facts: dict[str, Any]) -> None:
            """An event is not worth holding a command up for, so during an outage it is dropped."""
            nonlocal quiet_until
            if time.monotonic() >= quiet_until:
                try:
                    calls.emit(self._store, claimed.id, lease, kind, facts)
                except BrokerUnavailableError:
                    notices.extend([GAP_NOTICE] * (not quiet_until))
                    quiet_until = time.monotonic() + REPLY_SECONDS

        return Invocation(
            id=claimed.id,
            profile=profile,
            scope=self._scope(claimed.profile, claimed.session.grants),
            cancellation=cancellation,
            emit=emit,
            acquire=partial(self._environments.acquire, claimed, profile),
            gate=self._gate.run,
            notices=notices,
        )

    def _through_outages(self, step: Callable[[], T]) -> T | None:
        """Only for steps that are safe to repeat. Gives up when the worker is told to stop at once."""
        while True:
            try:
                return step()
            except BrokerUnavailableError as error:
                logger.debug("Trying again shortly: %s", error)
                if self._running.halted:
                    return None
                time.sleep(RETRY_SECONDS)
