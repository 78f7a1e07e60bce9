"""Uploads and downloads, from the client. Each is one call, whose bytes go through a conduit beside it."""

import logging
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeVar
from urllib.parse import quote, unquote

from hermes_tasks.client.call import Call
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.notifications import Waiter
from hermes_tasks.common.text import shorten
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import DROPPED_NOTICE, Result, is_output_dropped
from hermes_tasks.protocol import archive
from hermes_tasks.store.transfer_channel import TransferChannel

if TYPE_CHECKING:
    from hermes_tasks.client.session import Session

Path = str | os.PathLike[str]
OnProgress = Callable[[int, int], object]
PROGRESS_INTERVAL = 0.1
T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transfer:
    """A finished upload or download."""

    path: str
    """Of the copy."""
    size: int
    skipped: list[str]
    """A sentence for each thing that was left out of a folder."""


class TransferError(HermesTasksError):
    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result
        """Its call's, unless it failed on this side."""


class _Transfer(ABC):
    _operation: Literal["upload", "download"]
    _files: archive.Packer | archive.Unpacker

    def __init__(
        self,
        session: "Session",
        concurrency: ConcurrencyBackend,
        source: Path,
        destination: Path | None,
        progress: OnProgress | None,
    ) -> None:
        self._session = session
        self._concurrency = concurrency
        self._source = _check_path(source, "source")
        self._destination = "." if destination is None else _check_path(destination, "destination")
        self._name = archive.get_copy_name(self._source)
        self._progress = progress
        self._reported = (-math.inf, 0)
        """When, and with what total."""
        self._arrived: deque[bytes] = deque()
        self._unfinished: Call | None = None
        self._resources = ExitStack()
        self._is_over = False
        self._working = threading.Lock()
        """A cancelled task leaves its step running in a thread."""

    async def run(self) -> Transfer:
        paths = {"source": self._source, "destination": self._destination, "name": self._name}
        arguments = {key: quote(os.fsencode(it)) for key, it in paths.items()}
        tool = f"session.{self._operation}"
        describe = partial(self._session._build_request, tool, arguments, None, None, self._operation)
        try:
            await self._concurrency.run_callback(partial(self._step, self._prepare))
            result = await self._session._call(self._concurrency, describe, self._pump)
            self._unfinished = None
            if result.error is not None:
                raise self._failure(result.error.message, result)
            transfer = await self._concurrency.run_callback(
                partial(self._step, partial(self._conclude, result))
            )
        except Exception:
            await self._concurrency.run_callback(self._cleanup)
            raise
        except BaseException:
            self._concurrency.run_detached(self._cleanup)
            raise
        await self._concurrency.run_callback(self._cleanup)
        for notice in (*result.notices, *transfer.skipped):
            logger.warning("%s", shorten(notice, 2000))
        if self._progress is not None:
            await self._concurrency.run_callback(partial(self._progress, transfer.size, transfer.size))
        return transfer

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _move(self, transfer_channel: TransferChannel) -> bool:
        """Says whether there was a chunk to move."""

    @abstractmethod
    def _conclude(self, result: Result) -> Transfer: ...

    async def _pump(self, call: Call, waiter: Waiter) -> None:
        """Until the call has ended. It is the worker that gives up on a transfer that has stopped."""
        concurrency, self._unfinished = self._concurrency, call
        async with aclosing(
            call._events(concurrency, None, None)
        ) as events:  # no connections while it is queued
            if (await anext(events)).type == "finished":
                return
        transfer_channel = await concurrency.run_io(partial(self._step, partial(self._connect, call, waiter)))
        look_at = time.monotonic() + TIMINGS.result_poll_interval
        while not transfer_channel.is_broken:
            if await concurrency.run_io(partial(self._step, partial(self._move, transfer_channel))):
                await self._report()
            elif await concurrency.wait(waiter, TIMINGS.result_poll_interval):
                return
            elif time.monotonic() >= look_at:
                look_at = time.monotonic() + TIMINGS.result_poll_interval
                if await _has_ended(concurrency, call):
                    return
        await concurrency.run_io(transfer_channel.close)

    def _connect(self, call: Call, waiter: Waiter) -> TransferChannel:
        def on_data(_: TransferChannel, data: bytes) -> None:
            if data:
                self._arrived.append(data)
            waiter.notify()

        transfer_channel = TransferChannel(self._session._context.store.address, call.id, "client")
        self._resources.enter_context(closing(transfer_channel)).open(on_data)
        return transfer_channel

    async def _report(self) -> None:
        (when, total), now = self._reported, time.monotonic()
        if self._progress is not None and (now - when >= PROGRESS_INTERVAL or total != self._files.total):
            self._reported = (now, self._files.total)
            if self._files.done < self._files.total:  # the last is given when the copy is in place
                await self._concurrency.run_callback(
                    partial(self._progress, self._files.done, self._files.total)
                )

    def _step(self, work: Callable[[], T]) -> T:
        with self._working:
            if self._is_over:
                raise self._failure("It was cancelled.")
            try:
                return work()
            except archive.ArchiveError as error:
                raise self._failure(str(error)) from None
            except OSError as error:
                path = error.filename2 or error.filename
                raise self._failure(f"{error.strerror}: {path}" if path else str(error)) from error

    def _cleanup(self) -> None:
        if self._unfinished is not None and not self._session._context.is_closed:
            self._unfinished._cancel_in_background()
        with self._working:
            self._is_over = True
            self._resources.close()

    def _failure(self, why: str, result: Result | None = None) -> TransferError:
        """A name in `why` may be the environment's, and end up on a terminal."""
        return TransferError(f"Cannot {self._operation} {self._source!r}. {shorten(why, 2000)}", result)


class Upload(_Transfer):
    _operation = "upload"

    def _prepare(self) -> None:
        self._files = archive.Packer(os.path.join(os.getcwd(), os.path.expanduser(self._source)))
        self._chunks = self._resources.enter_context(closing(self._files.chunks()))

    def _move(self, transfer_channel: TransferChannel) -> bool:
        has_room = (
            transfer_channel.peer_connected
            and transfer_channel.sent - transfer_channel.taken_by_peer < archive.WINDOW_BYTES
        )
        if chunk := next(self._chunks, b"") if has_room else b"":
            transfer_channel.send(chunk)
        return bool(chunk)

    def _conclude(self, result: Result) -> Transfer:
        if is_output_dropped(result):
            raise self._failure(
                f"The files arrived, but which were skipped is not known. {DROPPED_NOTICE}", result
            )
        path = unquote(result.value["path"], errors="surrogateescape")
        return Transfer(path, self._files.done, result.value["skipped"])


class Download(_Transfer):
    _operation = "download"
    _files: archive.Unpacker

    def _prepare(self) -> None:
        """Where the copy goes is settled here, before the environment has said anything."""
        target = archive.resolve_target(os.path.expanduser(self._destination), self._name)
        self._files = self._resources.enter_context(closing(archive.Unpacker(target, is_trusted=False)))

    def _move(self, transfer_channel: TransferChannel) -> bool:
        if not self._arrived:
            return False
        chunk = self._arrived.popleft()
        self._files.feed(chunk)
        transfer_channel.send(taken=transfer_channel.taken + len(chunk))
        return True

    def _conclude(self, result: Result) -> Transfer:
        self._files.commit()
        return Transfer(self._files.target, self._files.done, self._files.skipped)


async def _has_ended(concurrency: ConcurrencyBackend, call: Call) -> bool:
    try:
        await call._await_result(concurrency, 0)
    except TimeoutError:
        return False
    return True


def _check_path(path: Path, role: str) -> str:
    text = os.fsdecode(path)
    try:
        if text and b"\0" not in os.fsencode(text):
            return text
    except UnicodeError:
        pass
    raise TransferError(f"The {role} {shorten(text)!r} is not a path.")
