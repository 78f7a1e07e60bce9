"""Makes Flower's Revoke and Terminate buttons cancel a call, and report it if they could not."""

from collections.abc import Callable
from typing import Any

from flower.api.control import TaskRevoke
from tornado.web import HTTPError

from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store import calls, fleet_status
from hermes_tasks.store.connection import Store

CONFIRM_TIMEOUT = 3


class Revoke(TaskRevoke):  # type: ignore[misc]
    """Flower's revoke handler, changed to answer 404 for an unknown call and 503 if Redis fails."""

    async def run_blocking(self, *arguments: Any, **options: Any) -> None:
        if not await super().run_blocking(*arguments, connection_errors=[HermesTasksError], **options):
            raise HTTPError(404, "There is no such call. To stop a nested call, revoke its program.")


def revoke(store: Store, broadcast: Callable[..., Any], call_id: str, **options: Any) -> bool:
    """Cancel a call, and return whether it exists. This replaces `app.control.revoke`, which is `broadcast`.

    It cancels through the call's record if it can, because a broadcast is lost while no worker is listening.
    """
    if not calls.exists(store, call_id):
        return False
    try:
        calls.cancel(store, call_id, "revoked", revoke=True)
    except HermesTasksError as error:  # Flower's Redis user may be read-only
        # A worker that is stopping obeys without replying, so check the call's state too.
        is_confirmed = broadcast(call_id, reply=True, limit=1, timeout=CONFIRM_TIMEOUT, **options)
        if not is_confirmed and call_id in fleet_status.unfinished_calls(store):
            raise ConnectionError(f"No worker confirmed the revoke. {error}") from error
    return True
