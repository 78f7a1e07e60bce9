"""Flower's Revoke and Terminate, made to cancel the call or say that they did not."""

from collections.abc import Callable
from typing import Any

from flower.api.control import TaskRevoke
from tornado.web import HTTPError

from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store import calls, fleet_status
from hermes_tasks.store.connection import Store

CONFIRM_TIMEOUT = 3


class Revoke(TaskRevoke):  # type: ignore[misc]
    async def run_blocking(self, *arguments: Any, **options: Any) -> None:
        if not await super().run_blocking(*arguments, connection_errors=[HermesTasksError], **options):
            raise HTTPError(404, "There is no such call. To stop a nested call, revoke its program.")


def revoke(store: Store, broadcast: Callable[..., Any], call_id: str, **options: Any) -> bool:
    """Whether there is such a call. A broadcast alone is lost while no worker listens."""
    if not calls.exists(store, call_id):
        return False
    try:
        calls.cancel(store, call_id, "revoked", revoke=True)
    except HermesTasksError as error:  # its Redis user may be one that cannot write
        # A draining worker obeys without a reply.
        is_confirmed = broadcast(call_id, reply=True, limit=1, timeout=CONFIRM_TIMEOUT, **options)
        if not is_confirmed and call_id in fleet_status.unfinished_calls(store):
            raise ConnectionError(f"No worker confirmed the revoke. {error}") from error
    return True
