"""Lets the client's logic be written once, for both blocking and asyncio callers.

Every operation that waits is a coroutine that takes a `ConcurrencyBackend`, and awaits only that backend's
methods.

- `AsyncClient` passes an `AsyncioBackend`. Its methods suspend as usual, so the event loop stays free.
- `Client` passes `SYNC`. Its methods are declared `async`, but simply block the calling thread. The coroutine
  therefore never suspends, and `run_sync` runs it to its end with a single `send`, without an event loop.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from hermes_tasks.client.notifications import Waiter
from hermes_tasks.model.errors import HermesTasksError

T = TypeVar("T")


class ConcurrencyBackend(Protocol):
    """The ways in which the client's coroutines may block or wait."""

    async def run_io(self, work: Callable[[], T]) -> T:
        """Run a short blocking operation, such as a Redis command."""

    async def run_callback(self, callback: Callable[[], T]) -> T:
        """Run something that may take a long time or make calls itself, such as a gateway's callback."""

    def run_detached(self, work: Callable[[], object]) -> None:
        """Run cleanup for a caller that has been interrupted and cannot await anything more."""

    def new_waiter(self) -> Waiter:
        """Return a waiter that this backend's `wait` can sleep on."""

    async def wait(self, waiter: Any, seconds: float) -> str:
        """Sleep until the waiter is notified. Return the payload, or "" if there is none or on timeout."""


class SyncBackend:
    """Does everything in the calling thread, and never suspends."""

    async def run_io(self, work: Callable[[], T]) -> T:
        return work()

    async def run_callback(self, callback: Callable[[], T]) -> T:
        return callback()

    def run_detached(self, work: Callable[[], object]) -> None:
        work()

    def new_waiter(self) -> Waiter:
        return Waiter()

    async def wait(self, waiter: Waiter, seconds: float) -> str:
        return waiter.wait(seconds)


SYNC = SyncBackend()


class _LoopWaiter(Waiter):
    """A waiter that any thread can notify, and on which an asyncio task sleeps."""

    def __init__(self) -> None:
        self.payloads: asyncio.Queue[str] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def notify(self, payload: str = "") -> None:
        with suppress(RuntimeError):  # its loop has been closed
            self._loop.call_soon_threadsafe(self.payloads.put_nowait, payload)


class AsyncioBackend:
    """Runs blocking work in threads. Waiting holds no thread, so any number of calls can be awaited."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads

    async def run_io(self, work: Callable[[], T]) -> T:
        try:
            future = self._threads.submit(work)
        except RuntimeError:
            raise HermesTasksError("The client is closed.") from None
        return await asyncio.wrap_future(future)

    async def run_callback(self, callback: Callable[[], T]) -> T:
        # A slow callback must not occupy the shared thread pool, which the calls that it makes need.
        thread = ThreadPoolExecutor(1, "hermes-tasks-callback")
        future = thread.submit(callback)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(future)

    def run_detached(self, work: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the client is closed
            self._threads.submit(work)

    def new_waiter(self) -> Waiter:
        return _LoopWaiter()

    async def wait(self, waiter: _LoopWaiter, seconds: float) -> str:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await waiter.payloads.get()
        return ""


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only `SYNC`, and return its value."""
    # If this thread has an event loop, the loop's hooks would register the async generators that start here
    # and close them when it ends. A blocking iterator has to outlive the loop.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        sys.set_asyncgen_hooks(*hooks)
    raise AssertionError("A blocking coroutine has suspended.")


def iterate_sync(generator: AsyncGenerator[T, None]) -> Iterator[T]:
    """Turn an async generator that awaits only `SYNC` into an ordinary iterator."""

    async def step() -> T:  # so that the generator starts inside `run_sync`
        return await anext(generator)

    try:
        while True:
            yield run_sync(step())
    except StopAsyncIteration:
        return
    finally:
        run_sync(generator.aclose())
