"""One call, from its claim to its stored result."""

import json
import math
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from hermes_tasks.catalog.view import ToolProvider
from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Encoded
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.invocation import ToolContext
from hermes_tasks.environments.manager import Environments
from hermes_tasks.environments.replies import Info
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.approvals import ApprovalWaiter
from hermes_tasks.execution.gate import Gate, unexpected
from hermes_tasks.execution.gateway_tools import GatewayToolProxy
from hermes_tasks.execution.proposals import Proposals
from hermes_tasks.execution.recorder import AuditFlusher, CallRecorder
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.execution.sanitize import sanitize_result
from hermes_tasks.execution.tool_resolver import ToolResolver
from hermes_tasks.execution.transfers import transfer
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message, Result
from hermes_tasks.monitoring.logs import AboutCall
from hermes_tasks.store import calls, processes
from hermes_tasks.store.arguments import fetch_arguments
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, through_outages
from hermes_tasks.worker.config_watcher import ConfigWatcher
from hermes_tasks.worker.lease import Lease
from hermes_tasks.worker.queue_selector import QueueSelector

T = TypeVar("T")


class CallRunner:
    def __init__(
        self,
        store: Store,
        deployment: ConfigWatcher,
        intake: QueueSelector,
        environments: Environments,
        lease: Lease,
        running: ActiveCalls,
    ) -> None:
        self._store = store
        self._deployment = deployment
        self._intake = intake
        self._environments = environments
        self._lease = lease
        self._running = running
        self._postman = AuditFlusher()
        self._errands = GatewayToolProxy(store, running, lambda: lease.id)

    def run(self, call_id: str) -> str:
        """Gives the call's final status, or why it was not this worker's to run."""
        self._deployment.current()  # a change may mean that the call is now another pool's
        lease, attempt = self._lease.id, secrets.token_hex(8)
        # Held from before the claim, because a cancel can follow the claim at once.
        with self._running.holding(call_id) as cancellation, AboutCall(call_id), ExitStack() as until_stored:
            claimed = self._through_outages(partial(calls.claim, self._store, call_id, lease, attempt))
            if not isinstance(claimed, ClaimedCall):
                return claimed or "unclaimed"
            self._running.claimed.add(call_id)
            cancellation.owner = claimed.session.token
            cancellation.on_aside = partial(self._intake.note_aside, claimed.profile)
            journal = CallRecorder(self._store, self._postman, call_id, lease)
            result = self._carry_out(claimed, journal, Proposals(journal, until_stored), cancellation)
            result = result.model_copy(update={"worker": self._lease.name})
            self._through_outages(partial(_finish, journal, result, cancellation.owner))
            return result.status

    def _carry_out(
        self, claimed: ClaimedCall, journal: CallRecorder, proposals: Proposals, cancellation: CancelScope
    ) -> Result:
        if claimed.cancel:
            cancellation.cancel(claimed.cancel)
        if claimed.seconds_left is not None:
            cancellation.limit(claimed.seconds_left, "deadline")
        try:
            if claimed.operation == "close":
                self._deployment.fixtures.library.end_session(claimed.session.token)
                self._through_outages(partial(self._environments.close, claimed))
            elif claimed.operation == "close_children":
                if environment := self._through_outages(partial(self._environments.existing, claimed)):
                    environment.request("close_shells", json.loads(claimed.arguments), Message, cancellation)
            else:
                return self._invoke(claimed, journal, proposals, cancellation)
            return Result(status="ok")
        except CallFailedError as error:
            return error.result()
        except Exception as error:
            return unexpected(claimed.id, error).result()

    def _invoke(
        self, claimed: ClaimedCall, journal: CallRecorder, proposals: Proposals, cancellation: CancelScope
    ) -> Result:
        session, fixtures = claimed.session, self._deployment.fixtures

        def terms_now(selections: str = session.selections) -> SessionConfig:
            return self._deployment.current().terms(claimed.profile, session, selections)

        def supplies() -> list[ToolProvider]:
            return [
                *fixtures.library.sources(claimed.profile, session.token),
                *self._errands.supplies(session),
            ]

        terms, emit, notices = terms_now(), journal.emit, journal.notices
        finder = ToolResolver(fixtures.built_in, supplies, terms_now, fixtures.library.meanings)
        asker = ApprovalWaiter(self._store, self._running, journal)
        gate = Gate(claimed, terms, terms_now, finder, journal, asker, self._deployment.observer, proposals)
        with self._environments.on_demand(
            claimed, terms.settings, cancellation, emit, notices
        ) as environment:
            call = ToolContext(
                id=claimed.id,
                shell=claimed.session.shell,
                session_name=claimed.caller,
                profile_name=claimed.profile,
                profile=terms.settings.profile,
                mask=terms.mask,
                fence=terms.policy.fence,
                cancellation=cancellation,
                emit=emit,
                acquire=environment,
                gate=gate.run,
                catalog=finder,
                ended_processes=partial(processes.ended, self._store, session.shell),
                notices=notices,
            )
            if claimed.operation == "tool":
                fetch = partial(self._fetch_arguments, claimed, cancellation)
                return gate.run(call, claimed.tool, fetch if claimed.left_in_redis else claimed.arguments)
            if claimed.operation in ("upload", "download"):
                return transfer(self._store, claimed, call, journal, plan_mode=terms.scope.plan_mode)
            info = {"backend": call.profile.terminal.backend, **call.request("info", {}, Info).model_dump()}
            return sanitize_result(Result(status="ok", value=info), call)

    def _fetch_arguments(self, claimed: ClaimedCall, cancellation: CancelScope) -> Payload:
        def fetch() -> Payload | None:
            with reserve(3 * claimed.left_in_redis, cancellation):
                return fetch_arguments(self._store, claimed.id)

        with suppress(BrokerUnavailableError):
            if found := through_outages(fetch, lambda: not cancellation.reason, math.inf):
                return found
        raise call_error(cancellation.reason or "broker_reset", started=False)

    def _through_outages(self, step: Callable[[], T]) -> T | None:
        """Gives up only when the worker is told to stop at once."""
        with suppress(BrokerUnavailableError):
            return through_outages(step, lambda: not self._running.halted, math.inf)
        return None


def _finish(journal: CallRecorder, result: Result, owner: str) -> None:
    """A large value may not compress at all, and is copied on its way to Redis."""
    size = 3 * result.value.json.size if isinstance(result.value, Encoded) else 0
    with reserve(size, CancelScope.never(owner)):
        journal.finish(result)
