"""Client operations that this package's own gateways and commands need, but that are not public API.

Nothing here is documented for users, and anything may change between releases. This is the only module that
may reach into the private attributes of the public classes on behalf of code outside `client/`.
"""

# ruff: noqa: SLF001

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from hermes_tasks.client.aio import AsyncCall, AsyncClient
from hermes_tasks.client.approvals import OnApproval
from hermes_tasks.client.call import Call
from hermes_tasks.client.client import Client
from hermes_tasks.client.concurrency import SYNC, run_sync
from hermes_tasks.client.deletion import DeletionOutcome, delete_session
from hermes_tasks.client.proposals import apply_proposal
from hermes_tasks.client.session import Session
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.client.user_shell import ShellCall
from hermes_tasks.plugin import Context
from hermes_tasks.store import approvals, sessions
from hermes_tasks.toolsets.scope import Selection

if TYPE_CHECKING:
    from hermes_tasks.embedded.stack import EmbeddedStack


def client_from_stack(stack: "EmbeddedStack") -> Client:
    """Like `Client.embedded`, for a stack that the caller has started with options of its own."""
    return Client._from_stack(stack)


def async_client_from_stack(start_stack: Callable[[], "EmbeddedStack"]) -> AsyncClient:
    """Like `AsyncClient.embedded`, for the stack that `start_stack` starts in a background thread."""
    return AsyncClient._from_factory(lambda: Client._from_stack(start_stack()))


def is_embedded(client: Client) -> bool:
    return client._context.connection.embedded is not None


def is_closed(client: Client) -> bool:
    return client._context.connection.is_closed


def is_request_open(client: Client, request_id: str) -> bool:
    return request_id in approvals.open_request_ids(client._context.store)


def time_out_request(client: Client, request_id: str) -> None:
    """End an approval request now, as if nobody had answered it in time."""
    approvals.answer(client._context.store, request_id, "timeout", "")


def apply_with_prompt(client: Client, proposal_id: str, on_approval: OnApproval) -> tuple[Call, bool]:
    """Like `Client.apply`, with a callback for approval requests. Also return whether the call is new."""
    applied = apply_proposal(client._context, proposal_id, on_approval)
    return Call(applied.call), applied.is_new


def delete_session_by_id(client: Client, profile: str, session_id: str) -> DeletionOutcome:
    """Delete a top-level session without opening it, which would create it if it did not exist."""
    key = sessions.session_key(client._context.store, profile, session_id)
    return run_sync(delete_session(client._context, SYNC, key, key, profile, only_if_known=True))


def open_provisionally(client: Client, profile: str, session_id: str) -> Session:
    """Return an existing top-level session, without fixing the scope of one that is closed."""
    client._read_manifest(profile)
    requested = sessions.SessionRecord(profile, session_id, [Selection()], is_provisional=True)
    return Session(SessionCore(client._context, requested, create=False))


def close_if_provisional(session: Session) -> bool:
    """Close a session again if only `open_provisionally` has opened it, and return whether that is so."""
    return run_sync(session._core.close_if_provisional(SYNC))


def prepare_shell(
    client: Client, profile: str, session_id: str, on_approval: OnApproval, *, is_interactive: bool
) -> ShellCall:
    """Return a call for a shell in a top-level session, without opening or creating that session."""
    return ShellCall(client._context, profile, session_id, on_approval, is_interactive=is_interactive)


def get_selections(session: Session) -> list[Selection]:
    """Return the selections that make up the session's scope, as this object last read them from Redis."""
    return session._core.record.selections


def refresh_session(session: Session) -> None:
    """Read the session's selections again, after it was narrowed through another `Session` object."""
    session._core.reopen()


def cancel_with_retries(call: Call | AsyncCall) -> None:
    """Cancel a call whose caller has been interrupted. This does not raise, and retries during an outage."""
    if isinstance(call, AsyncCall):
        call._concurrency.run_detached(call._core.cancel_with_retries)
    else:
        call._core.cancel_with_retries()


def on_cancel(context: Context, callback: Callable[[], object]) -> AbstractContextManager[object]:
    """Return a context manager within which `callback` is called if a gateway tool's call is cancelled."""
    return context._cancel_scope.on_cancel(lambda _reason: callback())
