"""Hooks into Celery's handling of revoked tasks."""

import logging
from collections.abc import Callable
from typing import Any

from celery.signals import task_revoked
from celery.worker import state


def on_task_revoked(callback: Callable[[str], bool]) -> None:
    """Call `callback` with a task's id whenever Celery discards or terminates a revoked task.

    If it returns True, Celery forgets the revoke, and so runs the task's next message.
    """

    def on_signal(request: Any, **_: object) -> None:
        if callback(request.id):
            state.revoked.discard(request.id)

    task_revoked.connect(on_signal, weak=False)
    # At each revoke, Celery would warn that it has no result backend to record it in.
    logging.getLogger("celery.worker.control").addFilter(lambda record: "in backend" not in str(record.msg))
