"""Receives the messages that the Lua scripts publish to one worker."""

from collections.abc import Callable

from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.store import approvals, copies, drains
from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription


class WorkerListener:
    """Subscribes to the worker's pub/sub channel, which has the same name as the worker's own queue.

    There are five kinds of message:

    - `heartbeat`: Redis has work for the worker, which the reply to a heartbeat lists.
    - `<request id> drain <timeout>`: an operator asks for a drain.
    - `<root> wanted <place>`: a call waits until the worker has saved that session's copy.
    - `<call id> answered`: an approval or a gateway tool that the call waits for has an answer.
    - `<call id> <reason>`: the call is cancelled.
    """

    def __init__(
        self,
        store: Store,
        channel: str,
        active_calls: ActiveCalls,
        request_heartbeat: Callable[[], None],
        *,
        on_drain: Callable[[str, float | None], None],
        on_copy_wanted: Callable[[str, str], None],
    ) -> None:
        self._on_drain = on_drain
        self._on_copy_wanted = on_copy_wanted
        self._active_calls = active_calls
        self._request_heartbeat = request_heartbeat
        # After a gap in the subscription, a heartbeat's reply has the cancellations that were missed.
        self._subscription = Subscription(store, [channel], self._on_message, request_heartbeat)

    def close(self) -> None:
        self._subscription.close()

    def _on_message(self, message: str) -> None:
        subject, _, reason = message.partition(" ")
        kind, _, detail = reason.partition(" ")
        if message == "heartbeat":
            self._request_heartbeat()
        elif kind == drains.REQUEST:
            self._on_drain(subject, float(detail) if detail else None)
        elif kind == copies.WANTED:
            self._on_copy_wanted(subject, detail)
        elif reason == approvals.ANSWERED:
            self._active_calls.wake(subject)
        else:
            self._active_calls.cancel(subject, reason)
