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
from hermes_tasks.environments.manager import EnvironmentManager
from hermes_tasks.environments.replies import InfoReply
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
from hermes_tasks.monitoring.logs import CallLogContext
from hermes_tasks.store import calls, processes
from hermes_tasks.store.arguments import fetch_arguments
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, retry_while_unavailable
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.worker.config_watcher import ConfigWatcher
from hermes_tasks.worker.lease import Lease
from hermes_tasks.worker.queue_selector import QueueSelector

T = TypeVar("T")


class CallRunner:
    def __init__(
        self,
        store: Store,
        config_watcher: ConfigWatcher,
        queue_selector: QueueSelector,
        environments: EnvironmentManager,
        lease: Lease,
        active_calls: ActiveCalls,
    ) -> None:
        self._store = store
        self._config_watcher = config_watcher
        self._queue_selector = queue_selector
        self._environments = environments
        self._lease = lease
        self._active_calls = active_calls
        self._flusher = AuditFlusher()
        self._errands = GatewayToolProxy(store, active_calls, lambda: lease.id)

    def run(self, call_id: str) -> str:
        """Gives the call's final status, or why it was not this worker's to run."""
        self._config_watcher.current()  # a change may mean that the call is now another pool's
        lease, attempt = self._lease.id, secrets.token_hex(8)
        # Held from before the claim, because a cancel can follow the claim at once.
        with (
            self._active_calls.holding(call_id) as cancel_scope,
            CallLogContext(call_id),
            ExitStack() as until_stored,
        ):
            claimed = self._through_outages(partial(calls.claim, self._store, call_id, lease, attempt))
            if not isinstance(claimed, ClaimedCall):
                return claimed or "unclaimed"
            self._active_calls.claimed.add(call_id)
            cancel_scope.root_session = claimed.session.token
            cancel_scope.on_aside = partial(self._queue_selector.note_aside, claimed.profile)
            recorder = CallRecorder(self._store, self._flusher, call_id, lease)
            result = self._carry_out(claimed, recorder, Proposals(recorder, until_stored), cancel_scope)
            result = result.model_copy(update={"worker": self._lease.name})
            self._through_outages(partial(_finish, recorder, result, cancel_scope.root_session))
            return result.status

    def _carry_out(
        self, claimed: ClaimedCall, recorder: CallRecorder, proposals: Proposals, cancel_scope: CancelScope
    ) -> Result:
        if claimed.cancel:
            cancel_scope.cancel(claimed.cancel)
        if claimed.seconds_left is not None:
            cancel_scope.cancel_after(claimed.seconds_left, "deadline")
        try:
            if claimed.operation == "close":
                self._config_watcher.services.library.end_session(claimed.session.token)
                self._through_outages(partial(self._environments.close, claimed))
            elif claimed.operation == "close_children":
                if environment := self._through_outages(partial(self._environments.existing, claimed)):
                    environment.request(
                        "close_sessions", json.loads(claimed.arguments), Message, cancel_scope
                    )
            else:
                return self._invoke(claimed, recorder, proposals, cancel_scope)
            return Result(status="ok")
        except CallFailedError as error:
            return error.result()
        except Exception as error:
            return unexpected(claimed.id, error).result()

    def _invoke(
        self, claimed: ClaimedCall, recorder: CallRecorder, proposals: Proposals, cancel_scope: CancelScope
    ) -> Result:
        session, services = claimed.session, self._config_watcher.services

        def current_config(selections: str = session.selections) -> SessionConfig:
            return self._config_watcher.current().config(claimed.profile, session, selections)

        def providers() -> list[ToolProvider]:
            return [
                *services.library.sources(claimed.profile, session.token),
                *self._errands.providers(session),
            ]

        config, emit, notices = current_config(), recorder.emit, recorder.notices
        resolver = ToolResolver(services.built_in, providers, current_config, services.library.embeddings)
        asker = ApprovalWaiter(self._store, self._active_calls, recorder)
        gate = Gate(
            claimed,
            config,
            current_config,
            resolver,
            recorder,
            asker,
            self._config_watcher.observer,
            proposals,
        )
        with self._environments.on_demand(
            claimed, config.settings, cancel_scope, emit, notices
        ) as environment:
            context = ToolContext(
                id=claimed.id,
                shell=claimed.session.session_ref,
                session_name=claimed.caller,
                profile_name=claimed.profile,
                profile=config.settings.profile,
                mask=config.mask,
                fence=config.policy.fence,
                cancel_scope=cancel_scope,
                emit=emit,
                acquire=environment,
                gate=gate.run,
                catalog=resolver,
                ended_processes=partial(processes.read_ended, self._store, session.session_ref),
                notices=notices,
            )
            if claimed.operation == "tool":
                fetch = partial(self._fetch_arguments, claimed, cancel_scope)
                return gate.run(
                    context, claimed.tool, fetch if claimed.large_arguments_size else claimed.arguments
                )
            if claimed.operation in ("upload", "download"):
                return transfer(self._store, claimed, context, recorder, plan_mode=config.scope.plan_mode)
            info = {
                "backend": context.profile.terminal.backend,
                **context.request("info", {}, InfoReply).model_dump(),
            }
            return sanitize_result(Result(status="ok", value=info), context)

    def _fetch_arguments(self, claimed: ClaimedCall, cancel_scope: CancelScope) -> Payload:
        def fetch() -> Payload | None:
            with reserve(3 * claimed.large_arguments_size, cancel_scope):
                return fetch_arguments(self._store, claimed.id)

        with suppress(BrokerUnavailableError):
            if found := retry_while_unavailable(fetch, lambda: not cancel_scope.reason, math.inf):
                return found
        raise call_error(cancel_scope.reason or "broker_reset", started=False)

    def _through_outages(self, step: Callable[[], T]) -> T | None:
        """Gives up only when the worker is told to stop at once."""
        with suppress(BrokerUnavailableError):
            return retry_while_unavailable(step, lambda: not self._active_calls.halted, math.inf)
        return None


def _finish(recorder: CallRecorder, result: Result, owner: str) -> None:
    """A large value may not compress at all, and is copied on its way to Redis."""
    size = 3 * result.value.json.size if isinstance(result.value, Encoded) else 0
    with reserve(size, CancelScope.shielded(owner)):
        recorder.finish(result)
