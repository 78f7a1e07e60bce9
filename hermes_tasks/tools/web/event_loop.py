"""Runs a coroutine on a call's own thread."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.model.reasons import call_error

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T], cancel_scope: CancelScope) -> T:
    """Run `work` in a new event loop, and cancel it if the call is cancelled or times out."""
    return asyncio.run(_watch(work, cancel_scope))


async def _watch(work: Coroutine[Any, Any, T], cancel_scope: CancelScope) -> T:
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)

    def stop(_: str) -> None:
        with suppress(RuntimeError):  # the work has just ended, and its loop is closed
            loop.call_soon_threadsafe(task.cancel)

    with cancel_scope.on_cancel(stop):
        while not task.done():
            await asyncio.wait([task], timeout=None if cancel_scope.reason else cancel_scope.remaining())
    if task.cancelled():
        raise call_error(cancel_scope.reason or "requested")
    return task.result()
