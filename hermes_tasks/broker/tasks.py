"""The Celery tasks. This is where a call enters a worker.

A task has no arguments, and its id is the call's id. The call itself is in a record in Redis, so Celery's own
tools show neither arguments nor output.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

from celery import Celery
from celery.exceptions import Ignore
from celery.worker import state

from hermes_tasks.broker.messages import TASK_NAMES
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.formats import FORMAT, NewerFormatError
from hermes_tasks.model.result import Status

logger = logging.getLogger(__name__)


def register_tasks(app: Celery, run_call: Callable[[str], str], sweep: Callable[[], None]) -> None:
    """Register a worker's tasks. `run_call` is `CallRunner.run`, which takes a call's id."""

    def call_task(task: Any) -> str:
        call_id, message_format = task.request.id, task.request.get("format", FORMAT)
        try:
            if message_format > FORMAT:
                raise NewerFormatError(f"The message of the call {call_id}", message_format)
            status = run_call(call_id)
        except NewerFormatError as error:
            logger.error("%s The call is left for another worker.", error)
            return "refused"
        if status in ("ok", "proposed"):
            return status
        _send_failure_event(call_id, status)
        raise Ignore  # otherwise Celery would report a success, even for a call that this worker did not run

    def sweep_task() -> None:
        with suppress(BrokerUnavailableError):  # beat sends the next sweep soon
            sweep()

    def wake_task() -> None:
        """Never runs. The message only interrupts the worker's `BRPOP`, to make it choose queues again."""

    for name in TASK_NAMES:
        app.task(call_task, name=name, bind=True, shared=False)
    app.task(sweep_task, name="sweep", shared=False, send_events=False)
    app.task(wake_task, name="wake", shared=False, Strategy=f"{__name__}:acknowledge_only")


def acknowledge_only(*_: Any, **__: Any) -> Callable[..., None]:
    """Return a Celery strategy that acknowledges a message and runs nothing."""
    return lambda message, *_: message.ack()


def _send_failure_event(call_id: str, status: str) -> None:
    """Tell Celery's monitors that a call was cancelled or has failed."""
    request = state.requests.get(call_id)
    if not request:  # the task was terminated, and Celery has sent the event itself
        return
    if status == "cancelled":
        request.send_event("task-revoked", terminated=True, signum=None, expired=False)
    elif status in get_args(Status):
        request.send_event("task-failed", exception=status, traceback=None)
