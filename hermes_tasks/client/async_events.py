"""The asynchronous iterator over a call's or a session's events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Self

from hermes_tasks.model.events import Event

Events = AsyncGenerator[Event, None]


class AsyncEvents:
    """An event iterator that survives a cancelled `anext`, and can move to another event loop.

    In both cases a plain async generator would be closed, and would look as if it had no more events. This
    class starts a new generator after the cursor of the last event instead.
    """

    def __init__(
        self, follow: Callable[[str | None, float | None], Events], after: str | None, timeout: float | None
    ) -> None:
        self._follow = follow
        self._cursor = after
        self._timeout = timeout
        self._deadline: float | None = None
        self._events: Events | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._has_ended:
            raise StopAsyncIteration
        if self._events is None or self._loop is not asyncio.get_running_loop():
            self._events = self._follow(self._cursor, self._seconds_left())
            self._loop = asyncio.get_running_loop()
        try:
            event = await anext(self._events)
        except BaseException as error:
            self._events, self._has_ended = None, isinstance(error, StopAsyncIteration)
            raise
        self._cursor = event.cursor
        if event.type == "finished":
            await self.aclose()
        return event

    async def aclose(self) -> None:
        events, self._events, self._has_ended = self._events, None, True
        if events is not None and self._loop is asyncio.get_running_loop():
            await events.aclose()

    def _seconds_left(self) -> float | None:
        if self._timeout is None:
            return None
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
            return self._timeout
        return max(0.0, self._deadline - time.monotonic())
