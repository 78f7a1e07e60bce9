"""Running a coroutine on a call's thread, for as long as the call is wanted."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.model.reasons import call_error

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T], cancellation: CancelScope) -> T:
    return asyncio.run(_watch(work, cancellation))


async def _watch(work: Coroutine[Any, Any, T], cancellation: CancelScope) -> T:
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)

    def stop(_: str) -> None:
        with suppress(RuntimeError):  # the work has just ended, and its loop is closed
            loop.call_soon_threadsafe(task.cancel)

    with cancellation.listening(stop):
        while not task.done():
            await asyncio.wait([task], timeout=None if cancellation.reason else cancellation.remaining())
    if task.cancelled():
        raise call_error(cancellation.reason or "requested")
    return task.result()
