"""Hooks into Celery's handling of revoked tasks."""

import logging
from collections.abc import Callable

from celery.signals import task_revoked


def on_task_revoked(callback: Callable[[str], None]) -> None:
    """Call `callback` with a task's id whenever Celery discards or terminates a revoked task."""
    task_revoked.connect(lambda request, **_: callback(request.id), weak=False)
    # At each revoke, Celery would warn that it has no result backend to record it in.
    logging.getLogger("celery.worker.control").addFilter(lambda record: "in backend" not in str(record.msg))
