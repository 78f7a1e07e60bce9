"""What an operation works with: the claimed call, and the parts of the worker that it may need."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.catalog.view import ToolProvider
from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.suspension import Suspension
from hermes_tasks.environments.manager import EnvironmentManager
from hermes_tasks.environments.services import SnapshotServices
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.approvals import ApprovalWaiter
from hermes_tasks.execution.checkpoints import NestedCallLog
from hermes_tasks.execution.gate import Gate
from hermes_tasks.execution.gateway_tools import GatewayToolProxy
from hermes_tasks.execution.proposals import ProposalBuffer
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.execution.runtime_config import LoadedConfig, SessionConfig, WorkerServices
from hermes_tasks.execution.takeover import CallHistory
from hermes_tasks.execution.tool_resolver import ToolResolver
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.monitoring.logs import masked_in_logs
from hermes_tasks.monitoring.observer import CallObserver
from hermes_tasks.store import processes
from hermes_tasks.store.arguments import fetch_arguments
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, retry_while_unavailable
from hermes_tasks.store.mailbox import LinkTable
from hermes_tasks.tools.context import ToolContext

T = TypeVar("T")


@dataclass(frozen=True)
class CallDependencies:
    """The parts of a worker that all of its calls share."""

    store: Store
    links: LinkTable
    services: WorkerServices
    get_config: Callable[[], LoadedConfig]
    """Returns the configuration, after reloading it if its files have changed."""
    environments: EnvironmentManager
    snapshots: SnapshotServices
    active_calls: ActiveCalls
    gateway_tools: GatewayToolProxy
    observer: CallObserver
    on_suspend: Callable[[str, bool], None]
    """Called with a call's profile, and with True when the call is suspended or False when it resumes."""

    def retry_until_halted(self, action: Callable[[], T]) -> T | None:
        """Retry `action` while Redis is unavailable. Return None if the worker halts first."""
        with suppress(BrokerUnavailableError):
            return retry_while_unavailable(action, lambda: not self.active_calls.is_halted, math.inf)
        return None


@dataclass(frozen=True)
class RunningCall:
    """A top-level call that this worker has claimed. Each function in `operations.py` takes one."""

    dependencies: CallDependencies
    claimed: ClaimedCall
    cancel_scope: CancelScope
    recorder: CallRecorder
    cleanup: ExitStack
    """Closed after the result has been stored."""
    history: CallHistory

    def load_config(self, selections: str | None = None) -> SessionConfig:
        """Return the session's configuration, as the worker's files have it now.

        `selections` replaces the session's choice of tools as it was at the claim. Raise `CallFailedError` if
        the worker no longer serves the profile.
        """
        session = self.claimed.session
        if selections is None:
            selections = session.selections
        return self.dependencies.get_config().for_session(self.claimed.profile, session, selections)

    @contextmanager
    def open_context(
        self, config: SessionConfig, tools: dict[str, Tool[ToolContext]] | None = None
    ) -> Iterator[ToolContext]:
        """Yield the call's `ToolContext`. The session's environment starts only if something asks for it.

        `tools` replace built-in tools by name, so that an operation can pass the gate as one of them.
        """
        dependencies, claimed, recorder = self.dependencies, self.claimed, self.recorder
        services = dependencies.services
        if config.env and config.env.secrets:
            self.cleanup.enter_context(masked_in_logs(config.env.secrets))
        if self.history.environment:  # the earlier worker's profile may have had other secrets
            config.mask.add(self.history.environment.secrets)
        resolver = ToolResolver(
            services.built_in_tools | tools if tools else services.built_in_tools,
            self._get_tool_providers,
            self.load_config,
            services.source_manager.embeddings,
        )
        history, proposals = self.history, ProposalBuffer(recorder, self.cleanup)
        signing_key = claimed.takeover.first_attempt if claimed.takeover else claimed.attempt
        nested_log = NestedCallLog(recorder, proposals, signing_key)
        gate = Gate(
            claimed=claimed,
            config=config,
            load_config=self.load_config,
            resolver=resolver,
            recorder=recorder,
            approvals=ApprovalWaiter(
                dependencies.store, dependencies.active_calls, claimed, recorder, dependencies.observer
            ),
            observer=dependencies.observer,
            proposals=proposals,
            nested_log=nested_log,
            inherited_entries=history.audit_entries,
        )
        with dependencies.environments.on_demand(
            claimed, config.settings, self.cancel_scope, recorder.emit, recorder.notices, history.environment
        ) as acquire_environment:
            told = claimed.resumption.notices if claimed.resumption else []  # the gate adds those
            if claimed.restore_notice and claimed.restore_notice not in told:
                recorder.notices.append(claimed.restore_notice)
            yield ToolContext(
                id=claimed.id,
                session_ref=claimed.session.session_ref,
                session_name=claimed.caller,
                profile_name=claimed.profile,
                profile=config.settings.profile,
                mask=config.mask,
                path_rules=config.policy.path_rules,
                cancel_scope=self.cancel_scope,
                suspension=Suspension(partial(dependencies.on_suspend, claimed.profile)),
                emit=recorder.emit,
                acquire_environment=acquire_environment,
                gate=gate.run,
                catalog=resolver,
                ended_processes=partial(
                    processes.read_ended, dependencies.store, claimed.session.session_ref
                ),
                executions=history.executions,
                nested_calls=history.nested_calls,
                checkpoints=nested_log,
                notices=recorder.notices,
                env=config.env,
                add_engine_time=recorder.add_engine_time,
            )

    def fetch_arguments(self) -> str | Payload:
        """Return the call's arguments as JSON. Large ones are fetched from Redis once there is memory."""
        if not self.claimed.large_arguments_size:
            return self.claimed.arguments

        def fetch() -> Payload | None:
            with reserve(3 * self.claimed.large_arguments_size, self.cancel_scope):
                return fetch_arguments(self.dependencies.store, self.claimed.id)

        with suppress(BrokerUnavailableError):
            if arguments := retry_while_unavailable(fetch, lambda: not self.cancel_scope.reason, math.inf):
                return arguments
        raise call_error(self.cancel_scope.reason or "broker_reset", started=False)

    def parse_arguments(self) -> Any:
        """Return the parsed arguments. This does not validate them, so never use it for a model's."""
        arguments = self.fetch_arguments()
        return json.loads(arguments if isinstance(arguments, str) else arguments.read())

    def _get_tool_providers(self) -> list[ToolProvider]:
        session = self.claimed.session
        return [
            *self.dependencies.services.source_manager.sources(self.claimed.profile, session.token),
            *self.dependencies.gateway_tools.get_providers(session),
        ]
