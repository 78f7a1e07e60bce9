"""The client's side of uploads and downloads.

A transfer is one call. While that call runs, an archive travels on its byte channel.
"""

import logging
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar
from urllib.parse import quote, unquote

from hermes_tasks.client.channels import ChannelCall
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.common.text import shorten
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import DROPPED_NOTICE, Result, is_output_dropped
from hermes_tasks.protocol import archive

Path = str | os.PathLike[str]
OnProgress = Callable[[int, int], object]
PROGRESS_INTERVAL = 0.1
T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transfer:
    """A finished upload or download."""

    path: str
    """The path of the copy."""
    size: int
    """How many bytes were copied."""
    skipped: list[str]
    """One sentence for each of the first 15 things that were left out of a folder, and a count of the rest.
    """


class TransferError(HermesTasksError):
    """An upload or a download failed.

    Attributes:
        result (Result | None): The result of the transfer's call, or `None` if it failed on the gateway's
            side.
    """

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class _TransferJob(ABC):
    """Runs one transfer. A subclass supplies the steps that differ between upload and download."""

    _operation: Literal["upload", "download"]
    _files: archive.Packer | archive.Unpacker

    def __init__(
        self,
        session: SessionCore,
        concurrency: ConcurrencyBackend,
        source: Path,
        destination: Path | None,
        progress: OnProgress | None,
    ) -> None:
        self._concurrency = concurrency
        self._source = _check_path(source, "source")
        self._destination = "." if destination is None else _check_path(destination, "destination")
        self._name = archive.get_copy_name(self._source)
        self._progress = progress
        self._last_report = (-math.inf, 0)
        """The time of the last progress report, and the total that it gave."""
        self._call = ChannelCall(session, concurrency)
        (self._channel,) = self._call.channels
        self._resources = ExitStack()
        self._is_cleaned_up = False
        self._step_lock = threading.Lock()
        """Makes `_cleanup` wait for a step that a cancelled asyncio task has left running in a thread."""

    async def run(self) -> Transfer:
        paths = {"source": self._source, "destination": self._destination, "name": self._name}
        # Percent-encoding lets JSON carry a path that is not valid UTF-8.
        arguments = {key: quote(os.fsencode(it)) for key, it in paths.items()}
        tool = f"session.{self._operation}"
        try:
            await self._concurrency.run_callback(partial(self._run_step, self._prepare))
            result = await self._call.run(tool, arguments, operation=self._operation, step=self._step)
            if result.error is not None:
                raise self._error(result.error.message, result)
            transfer = await self._concurrency.run_callback(
                partial(self._run_step, partial(self._finish, result))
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
    def _prepare(self) -> None:
        """Open the local files, before the call is submitted."""

    @abstractmethod
    def _can_move(self) -> bool:
        """Return whether there is a chunk to send or to store."""

    @abstractmethod
    def _move_chunk(self) -> None:
        """Send or store one chunk."""

    @abstractmethod
    def _finish(self, result: Result) -> Transfer:
        """Complete the transfer after its call has succeeded."""

    async def _step(self) -> bool:
        if not self._can_move():
            return False
        await self._concurrency.run_io(partial(self._run_step, self._move_chunk))
        await self._report_progress()
        return True

    async def _report_progress(self) -> None:
        (when, total), now = self._last_report, time.monotonic()
        if self._progress is not None and (now - when >= PROGRESS_INTERVAL or total != self._files.total):
            self._last_report = (now, self._files.total)
            if self._files.done < self._files.total:  # `run` reports 100% once the copy is in place
                await self._concurrency.run_callback(
                    partial(self._progress, self._files.done, self._files.total)
                )

    def _run_step(self, work: Callable[[], T]) -> T:
        """Run one blocking step, and turn its file errors into `TransferError`."""
        with self._step_lock:
            if self._is_cleaned_up:
                raise self._error("It was cancelled.")
            try:
                return work()
            except archive.ArchiveError as error:
                raise self._error(str(error)) from None
            except OSError as error:
                path = error.filename2 or error.filename
                raise self._error(f"{error.strerror}: {path}" if path else str(error)) from error

    def _cleanup(self) -> None:
        with self._step_lock:
            self._is_cleaned_up = True
            self._resources.close()

    def _error(self, reason: str, result: Result | None = None) -> TransferError:
        """Build the error. `reason` is escaped, since it may hold a file name from the environment."""
        return TransferError(f"Cannot {self._operation} {self._source!r}. {shorten(reason, 2000)}", result)


class Upload(_TransferJob):
    _operation = "upload"

    def _prepare(self) -> None:
        self._files = archive.Packer(os.path.join(os.getcwd(), os.path.expanduser(self._source)))
        self._chunks = self._resources.enter_context(closing(self._files.chunks()))

    def _can_move(self) -> bool:
        return self._channel.room >= archive.CHUNK_BYTES

    def _move_chunk(self) -> None:
        if chunk := next(self._chunks, b""):
            self._channel.write(chunk)
        else:
            self._channel.write_eof()

    def _finish(self, result: Result) -> Transfer:
        if is_output_dropped(result):
            raise self._error(
                f"The files arrived, but which were skipped is not known. {DROPPED_NOTICE}", result
            )
        path = unquote(result.value["path"], errors="surrogateescape")
        return Transfer(path, self._files.done, result.value["skipped"])


class Download(_TransferJob):
    _operation = "download"
    _files: archive.Unpacker

    def _prepare(self) -> None:
        """Decide where the copy goes now, so that nothing that the environment sends can influence it."""
        target = archive.resolve_target(os.path.expanduser(self._destination), self._name)
        self._files = self._resources.enter_context(closing(archive.Unpacker(target, is_trusted=False)))

    def _can_move(self) -> bool:
        return self._channel.readable > 0

    def _move_chunk(self) -> None:
        self._files.feed(self._channel.read())

    def _finish(self, result: Result) -> Transfer:
        self._files.commit()
        return Transfer(self._files.target, self._files.done, self._files.skipped)


def _check_path(path: Path, role: str) -> str:
    text = os.fsdecode(path)
    try:
        if text and b"\0" not in os.fsencode(text):
            return text
    except UnicodeError:
        pass
    raise TransferError(f"The {role} {shorten(text)!r} is not a path.")
