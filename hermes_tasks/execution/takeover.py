"""Prepares a worker to continue a call that another worker has begun."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.executions import CallExecutions, GuestRequest
from hermes_tasks.environments.manager import EnvironmentManager
from hermes_tasks.environments.replies import ExecutionList
from hermes_tasks.model.reasons import call_error, unknown_outcome_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.store import recovery
from hermes_tasks.store.audit import AuditEntry
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, retry_while_unavailable
from hermes_tasks.tools.nested_tracker import NestedCallTracker

logger = logging.getLogger(__name__)


@dataclass
class CallHistory:
    """What workers have done for a call so far. It starts out empty, unless the call is being taken over."""

    executions: CallExecutions = field(default_factory=CallExecutions)
    nested_calls: NestedCallTracker = field(default_factory=NestedCallTracker)
    environment: Environment | None = None
    """The environment in which an earlier worker has started the call's work."""
    audit_entries: dict[str, AuditEntry] = field(default_factory=dict)
    """The entries that earlier workers have stored, by call id."""
    output_lengths: dict[str, int] = field(default_factory=dict)
    """The characters of live output that earlier workers have stored, by stream."""

    @classmethod
    def for_claim(cls, claimed: ClaimedCall) -> "CallHistory":
        if claimed.takeover is None:
            return cls()
        takeover = claimed.takeover
        return cls(nested_calls=NestedCallTracker(takeover.unstarted_after, takeover.unstarted_ids))

    def load(
        self,
        store: Store,
        environments: EnvironmentManager,
        claimed: ClaimedCall,
        cancel_scope: CancelScope,
        cleanup: ExitStack,
    ) -> None:
        """Read what earlier workers have done. Raise `CallFailedError` if the call cannot be recovered.

        Attaching to the guest fences the earlier worker off. So if the guest then has no execution of the
        call, none will ever arrive, and this worker can start the call.
        """
        logger.info("Taking over the call %s.", claimed.id)
        takeover = claimed.takeover
        assert takeover is not None
        if claimed.environment is not None:
            timeout = max(takeover.reattach_seconds, TIMINGS.guest_stop_timeout)
            with ExitStack() as in_use:
                resumed = environments.resume(claimed.environment, cancel_scope, time.monotonic() + timeout)
                environment = in_use.enter_context(resumed)
                if ids := _list_executions(environment, claimed.id, timeout):
                    self.executions, self.environment = CallExecutions(ids, environment), environment
                    cleanup.enter_context(in_use.pop_all())
        if self.environment is None:
            self.nested_calls.inherit(0)
        self.audit_entries = retry_while_unavailable(partial(recovery.read_audit_entries, store, claimed.id))
        self.output_lengths = retry_while_unavailable(
            partial(recovery.read_output_lengths, store, claimed.id)
        )
        self.nested_calls.note_audited(self.audit_entries)


def _list_executions(environment: Environment, call_id: str, timeout: float) -> list[str]:
    deadline = CancelScope()
    deadline.cancel_after(timeout, "time_limit")
    request = GuestRequest("executions", {"call_id": call_id}, ExecutionList, deadline, timeout)
    try:
        found = request.send(environment)
    except CallFailedError as error:
        if error.code == "environment_lost":
            raise
        raise unknown_outcome_error() from None  # the error is about this request, and not about the call
    if found.was_dropped:
        raise call_error("worker_lost")
    return found.ids
