"""The client's side of `hermes-tasks shell`. It is not public API: see `internal.py`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hermes_tasks.client.approvals import OnApproval
from hermes_tasks.client.channels import ChannelCall
from hermes_tasks.client.concurrency import SYNC, run_sync
from hermes_tasks.client.context import ClientContext
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.common.text import shorten
from hermes_tasks.model.approvals import default_approver
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import Result
from hermes_tasks.protocol.channels import WINDOW_BYTES
from hermes_tasks.protocol.terminal import TERMINAL_WINDOW_BYTES
from hermes_tasks.store import sessions
from hermes_tasks.store.calls import MAX_TIMEOUT
from hermes_tasks.store.sessions import SessionRecord


class _ExistingSession(SessionCore):
    """A session that somebody else has opened. It is never created, and its scope is left as it is."""

    def reopen(self, *, create: bool = True) -> SessionRecord:
        store = self.context.store
        key = sessions.session_key(store, self.profile, self.id)
        token = sessions.find_token(store, key)
        if token is None:
            raise HermesTasksError(
                f"The profile '{shorten(self.profile)}' has no open session '{shorten(self.id)}'. "
                "`hermes-tasks calls` shows the sessions of recent calls."
            )
        self.record = replace(self.record, key=key, token=token)
        return self.record


class ShellCall:
    """The call of one shell. `guest/user_shell.py` says what its two channels carry."""

    def __init__(
        self,
        context: ClientContext,
        profile: str,
        session_id: str,
        on_approval: OnApproval,
        *,
        is_interactive: bool,
    ) -> None:
        """Raise `HermesTasksError` if the session is not open. `on_approval` gets all of its requests."""
        session = _ExistingSession(context, SessionRecord(profile, session_id, []), on_approval=on_approval)
        self._call = ChannelCall(session, SYNC, 2, TERMINAL_WINDOW_BYTES if is_interactive else WINDOW_BYTES)
        self.channels = self._call.channels

    @property
    def id(self) -> str | None:
        """The call's id, from the first step on."""
        return self._call.id

    def run(self, arguments: dict[str, Any], step: Callable[[], bool]) -> Result:
        """Run the shell with either a `terminal` or a `script`. `step` is as for `ChannelCall.run`."""

        async def take_step() -> bool:
            return step()

        arguments = {**arguments, "person": default_approver()}
        return run_sync(
            self._call.run("session.shell", arguments, operation="shell", step=take_step, timeout=MAX_TIMEOUT)
        )
