"""The two ways to wait. What waits is written once, as coroutines, and is given one of these.

Under `SyncBackend` a coroutine never suspends, so `run_sync` and `iterate_sync` run it without an event loop.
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
    async def run_io(self, work: Callable[[], T]) -> T:
        """For a short exchange with Redis."""

    async def run_callback(self, callback: Callable[[], T]) -> T:
        """For the gateway's own code, which may take long and make calls."""

    def run_detached(self, work: Callable[[], object]) -> None:
        """For what has to be done for a caller who is leaving."""

    def new_waiter(self) -> Waiter: ...

    async def wait(self, waiter: Any, seconds: float) -> str: ...


class SyncBackend:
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
    def __init__(self) -> None:
        self.payloads: asyncio.Queue[str] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def notify(self, payload: str = "") -> None:
        with suppress(RuntimeError):  # its loop has been closed
            self._loop.call_soon_threadsafe(self.payloads.put_nowait, payload)


class AsyncioBackend:
    """Only the exchanges take a thread, so any number of calls can be awaited."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads

    async def run_io(self, work: Callable[[], T]) -> T:
        try:
            done = self._threads.submit(work)
        except RuntimeError:
            raise HermesTasksError("The client is closed.") from None
        return await asyncio.wrap_future(done)

    async def run_callback(self, callback: Callable[[], T]) -> T:
        own = ThreadPoolExecutor(1, "hermes-tasks-callback")
        done = own.submit(callback)
        own.shutdown(wait=False)
        return await asyncio.wrap_future(done)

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
    # Or this thread's event loop would adopt the generators that start here, and close them at its end.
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
    async def step() -> T:  # so that the generator starts inside `run_sync`
        return await anext(generator)

    try:
        while True:
            yield run_sync(step())
    except StopAsyncIteration:
        return
    finally:
        run_sync(generator.aclose())
