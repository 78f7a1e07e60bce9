"""`read_bytes` and `write_bytes`: transfers of one file's content that raise what `open` would."""

import errno
import io
import os

from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.client.transfers import Download, Path, TransferError, Upload
from hermes_tasks.common.text import shorten
from hermes_tasks.model.result import Result
from hermes_tasks.protocol.archive import MAX_READ_BYTES, build_too_large_error

Bytes = bytes | bytearray | memoryview


class _LimitedBuffer(io.BytesIO):
    """Enforces the limit for a file that grows while it is read, and for a guest that ignores the limit."""

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        if self.tell() + len(data) > MAX_READ_BYTES:
            raise build_too_large_error(MAX_READ_BYTES)
        return super().write(data)


class _ReadBytes(Download):
    _operation = "read_bytes"
    _is_file_object_slow = False

    def _describe(self) -> str:
        return f"read {self._source!r}"


class _WriteBytes(Upload):
    _operation = "write_bytes"
    _is_file_object_slow = False

    def _describe(self) -> str:
        return f"write {self._destination!r}"

    def _read_reply(self, result: Result) -> tuple[str, list[str]]:
        return self._destination, []


async def read_bytes(session: SessionCore, concurrency: ConcurrencyBackend, path: Path) -> bytes:
    name, buffer = os.fspath(path), _LimitedBuffer()
    try:
        await _ReadBytes(session, concurrency, name, buffer).run()
    except TransferError as error:
        if error.errno is None:
            raise
        raise _to_os_error(error, error.errno, name) from error
    return buffer.getvalue()


async def write_bytes(session: SessionCore, concurrency: ConcurrencyBackend, path: Path, data: Bytes) -> int:
    name, source = (
        os.fspath(path),
        io.BytesIO(data if isinstance(data, bytes) else memoryview(data).tobytes()),
    )
    try:
        return (await _WriteBytes(session, concurrency, source, name).run()).size
    except TransferError as error:
        if error.errno is None:
            raise
        raise _to_os_error(error, error.errno, name) from error


def _to_os_error(error: TransferError, code: int, path: str) -> OSError:
    """Return the built-in exception. It has the system's usual text, unless there is more to explain."""
    text = os.strerror(code)
    if error.result is not None and error.result.error is not None:
        reason = error.result.error.message
        text = text if reason.startswith(f"{text}: ") else shorten(reason, 2000)
    elif code == errno.EFBIG:
        text = str(build_too_large_error(MAX_READ_BYTES))
    return OSError(code, text.removesuffix("."), path)
