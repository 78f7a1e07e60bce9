"""Waits for a call on Hermes' tool thread, the only thread that sees an interrupt and can prompt the user."""

import math
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from tools.environments.base import touch_activity_if_due
from tools.interrupt import is_interrupted

from hermes_tasks import Call, Client
from hermes_tasks.client import internal
from hermes_tasks.gateways.hermes.approvals import ask_user
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.errors import HermesTasksError, UnknownCallError
from hermes_tasks.model.events import ApprovalRequested, Finished
from hermes_tasks.model.result import Result

INTERRUPT_POLL_INTERVAL = 0.02
"""Hermes signals an interrupt only by setting a flag, so it has to be polled."""
CANCEL_TIMEOUT = 10
Update = ApprovalRequest | Result | Exception


def wait_for_result(client: Client, call: Call) -> Result:
    """Return the call's result. Meanwhile, ask for its approvals, and cancel it if Hermes is interrupted."""
    updates: SimpleQueue[Update] = SimpleQueue()
    try:
        threading.Thread(
            target=_read_events, args=(call, updates), name="hermes-tasks-call", daemon=True
        ).start()
        return _poll(client, call, updates)
    except BaseException:
        internal.cancel_with_retries(call)
        raise


def _poll(client: Client, call: Call, updates: SimpleQueue[Update]) -> Result:
    activity = dict.fromkeys(("start", "last_touch"), time.monotonic())
    deadline = math.inf
    while time.monotonic() < deadline:
        was_cancelled = deadline < math.inf
        if not was_cancelled and is_interrupted():
            call.cancel()
            deadline = time.monotonic() + CANCEL_TIMEOUT
        # Without this, Hermes' chat gateway would decide that the agent is stuck.
        touch_activity_if_due(activity, "waiting for a worker")
        try:
            item = updates.get(timeout=INTERRUPT_POLL_INTERVAL)
        except Empty:
            continue
        if isinstance(item, Result):
            return item
        if isinstance(item, Exception):
            raise item
        # The request may have been answered or withdrawn while the user was asked about another.
        if deadline == math.inf and any(it.id == item.id for it in client.approvals()):
            choice, approver = ask_user(item)
            with suppress(UnknownCallError):
                client.answer(item.id, choice, approver=approver)
    raise HermesTasksError("It was interrupted, and its worker has not yet said that it stopped.")


def _read_events(call: Call, updates: SimpleQueue[Update]) -> None:
    """Put the call's approval requests, and then its result or an exception, on the queue."""
    try:
        for event in call.events():
            if isinstance(event, ApprovalRequested):
                updates.put(event.request)
            elif isinstance(event, Finished):
                updates.put(event.result)
    except Exception as error:
        updates.put(error)
