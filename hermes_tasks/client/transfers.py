"""The client's side of uploads and downloads.

A transfer is one call. While that call runs, an archive travels on its byte channel.
"""

import errno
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
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from hermes_tasks.client import file_objects
from hermes_tasks.client.channels import ChannelCall
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.file_objects import Readable, Writable
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.common.text import shorten
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import DROPPED_NOTICE, CallError, Result, is_output_dropped
from hermes_tasks.protocol.archive import CHUNK_BYTES, ArchiveError, describe_error
from hermes_tasks.protocol.packing import BasePacker, Packer
from hermes_tasks.protocol.placement import get_copy_name, resolve_target
from hermes_tasks.protocol.unpacking import BaseUnpacker, Unpacker

Path = str | os.PathLike[str]
OnProgress = Callable[[int, int], object]
PROGRESS_INTERVAL = 0.1
T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transfer:
    """A finished upload or download."""

    path: str
    """The path of the copy. It is empty after a download into a file object."""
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
        errno (int | None): The cause as a constant such as `errno.ENOENT`, on whichever side it arose. It is
            `None` if the cause was not a file, as when the call was cancelled.
    """

    def __init__(self, message: str, result: Result | None = None, errno: int | None = None) -> None:
        super().__init__(message)
        self.result = result
        self.errno = errno


class _TransferJob(ABC):
    """Runs one transfer. A subclass supplies the steps that differ between upload and download."""

    _operation: str
    _files: BasePacker | BaseUnpacker
    _is_file_object_slow = True
    """Whether a file object may block for long, and must be kept out of the client's shared threads."""

    def __init__(
        self,
        session: SessionCore,
        concurrency: ConcurrencyBackend,
        source: str,
        destination: str,
        file: Any,
        progress: OnProgress | None,
    ) -> None:
        """With a `file`, the path at the gateway's end is empty."""
        self._concurrency = concurrency
        self._source = source
        self._destination = destination
        self._file = file
        self._name = get_copy_name(source) if source else file_objects.get_file_name(file)
        self._progress = progress
        self._last_report = (-math.inf, 0)
        """The time of the last progress report, and the total that it gave."""
        self._call = ChannelCall(session, concurrency)
        (self._channel,) = self._call.channels
        self._resources = ExitStack()
        self._has_ended = False
        self._step_lock = threading.Lock()
        """Held during a step, which a cancelled asyncio task can leave running in a thread."""

    async def run(self) -> Transfer:
        paths = {"source": self._source, "destination": self._destination, "name": self._name}
        # Percent-encoding lets JSON carry a path that is not valid UTF-8.
        arguments = {key: quote(os.fsencode(it)) for key, it in paths.items()}
        tool = f"session.{self._operation}"
        try:
            await self._concurrency.run_callback(partial(self._run_step, self._prepare))
            result = await self._call.run(tool, arguments, operation=self._operation, step=self._step)
            if result.error is not None:
                raise self._error(result.error.message, result, _get_errno(result.error))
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
        may_block = self._file is not None and self._is_file_object_slow
        run = self._concurrency.run_callback if may_block else self._concurrency.run_io
        await run(partial(self._run_step, self._move_chunk))
        await self._report_progress()
        return True

    async def _report_progress(self) -> None:
        (when, last_total), now = self._last_report, time.monotonic()
        done, total = self._files.done, self._files.total
        if self._progress is not None and (now - when >= PROGRESS_INTERVAL or total != last_total):
            self._last_report = (now, total)
            if done < total or (done and not total):  # `run` reports 100% once the copy is in place
                await self._concurrency.run_callback(partial(self._progress, done, total))

    def _run_step(self, work: Callable[[], T]) -> T:
        """Run one blocking step, and turn its file errors into `TransferError`."""
        try:
            with self._step_lock:
                if self._has_ended:
                    raise self._error("It was cancelled.")
                return work()
        except (ArchiveError, OSError) as error:
            raise self._error(describe_error(error), code=error.errno) from error
        finally:
            if self._has_ended:
                self._cleanup()

    def _cleanup(self) -> None:
        """Close the local files, or leave that to a running step, which may be blocked in a file object."""
        self._has_ended = True
        if self._step_lock.acquire(blocking=False):
            try:
                self._resources.close()
            finally:
                self._step_lock.release()

    def _describe(self) -> str:
        return f"{self._operation} {self._source!r}" if self._source else f"upload to {self._destination!r}"

    def _error(self, reason: str, result: Result | None = None, code: int | None = None) -> TransferError:
        """Build the error. `reason` is escaped, since it may hold a file name from the environment."""
        return TransferError(f"Cannot {self._describe()}. {shorten(reason, 2000)}", result, code)


class Upload(_TransferJob):
    _operation = "upload"

    def __init__(
        self,
        session: SessionCore,
        concurrency: ConcurrencyBackend,
        source: Path | Readable,
        destination: Path | None,
        progress: OnProgress | None = None,
    ) -> None:
        path, file = _split_path_or_file(source, "read", "source")
        target = _check_path("." if destination is None else destination, "destination")
        super().__init__(session, concurrency, path, target, file, progress)

    def _prepare(self) -> None:
        if self._file is None:
            self._files = Packer(os.path.join(os.getcwd(), os.path.expanduser(self._source)))
        else:
            self._files = file_objects.build_packer(self._file)
        self._chunks = self._resources.enter_context(closing(self._files.chunks()))

    def _can_move(self) -> bool:
        return self._channel.room >= CHUNK_BYTES

    def _move_chunk(self) -> None:
        if chunk := next(self._chunks, b""):
            self._channel.write(chunk)
        else:
            self._channel.write_eof()

    def _finish(self, result: Result) -> Transfer:
        path, skipped = self._read_reply(result)
        return Transfer(path, self._files.done, skipped)

    def _read_reply(self, result: Result) -> tuple[str, list[str]]:
        """Return the copy's path, and what was skipped."""
        if is_output_dropped(result):
            raise self._error(
                f"The files arrived, but which were skipped is not known. {DROPPED_NOTICE}", result
            )
        return unquote(result.value["path"], errors="surrogateescape"), result.value["skipped"]


class Download(_TransferJob):
    _operation = "download"
    _files: BaseUnpacker

    def __init__(
        self,
        session: SessionCore,
        concurrency: ConcurrencyBackend,
        source: Path,
        destination: Path | Writable | None,
        progress: OnProgress | None = None,
        *,
        trust_links: bool = False,
    ) -> None:
        path, file = _split_path_or_file("." if destination is None else destination, "write", "destination")
        super().__init__(session, concurrency, _check_path(source, "source"), path, file, progress)
        self._trust_links = trust_links

    def _prepare(self) -> None:
        """Decide where the copy goes now, so that nothing that the environment sends can influence it."""
        if self._file is None:
            target = resolve_target(os.path.expanduser(self._destination), self._name)
            self._files = Unpacker(target, is_trusted=self._trust_links)
        else:
            self._files = file_objects.build_unpacker(self._file)
        self._resources.enter_context(closing(self._files))

    def _can_move(self) -> bool:
        return self._channel.readable > 0

    def _move_chunk(self) -> None:
        self._files.feed(self._channel.read_piece())

    def _finish(self, result: Result) -> Transfer:
        self._files.commit()
        if isinstance(self._files, Unpacker):
            return Transfer(self._files.target, self._files.done, self._files.skipped)
        if hasattr(self._file, "flush"):  # a full disk must fail the download
            self._file.flush()
        return Transfer("", self._files.done, [])


def _get_errno(error: CallError) -> int | None:
    """Return this system's number for the errno that a failed call names. A refusal counts as `EACCES`."""
    code = errno.EACCES if error.code == "blocked" else vars(errno).get(error.details.get("errno", ""))
    return code if isinstance(code, int) else None


def _split_path_or_file(end: object, method: str, role: str) -> tuple[str, Any]:
    """Return a path and None, or "" and a file object that has `method`."""
    if isinstance(end, str | bytes | os.PathLike):
        return _check_path(end, role), None
    file_objects.check_file_object(end, method, role)
    return "", end


def _check_path(path: Path | bytes, role: str) -> str:
    text = os.fsdecode(path)
    try:
        if text and b"\0" not in os.fsencode(text):
            return text
    except UnicodeError:
        pass
    code = errno.EINVAL if text else errno.ENOENT
    raise TransferError(f"The {role} {shorten(text)!r} is not a path.", errno=code)
