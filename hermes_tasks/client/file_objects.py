"""Adapts the file objects that a gateway passes to `upload` and `download`."""

import errno
import inspect
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from hermes_tasks.protocol.packing import ContentPacker
from hermes_tasks.protocol.unpacking import ContentUnpacker


class Readable(Protocol):
    """A binary file object that is open for reading."""

    def read(self, size: int, /) -> bytes | None: ...


class Writable(Protocol):
    """A binary file object that is open for writing."""

    def write(self, data: bytes, /) -> object: ...


def check_file_object(file: Any, method: str, role: str) -> None:
    """Raise `TypeError` unless `file` is a binary file object with this blocking method."""
    if not callable(getattr(file, method, None)):
        raise TypeError(f"The {role} must be a path or a binary file object, not {type(file).__name__}.")
    if isinstance(file, io.TextIOBase) or isinstance(getattr(file, "encoding", None), str):
        raise _build_text_mode_error(method, role)
    if inspect.iscoroutinefunction(getattr(file, method)):
        raise TypeError(f"The {role}'s {method} method is async. Pass an ordinary binary file object.")


def get_file_name(file: object) -> str:
    """Return the last part of the path that a file object was opened with, or "" if it has none."""
    path = getattr(file, "name", None)
    name = os.path.basename(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else ""
    return "" if name in (".", "..", "<stdin>") or "\0" in name else name


def build_packer(file: Readable) -> ContentPacker:
    """Return a packer that reads `file` from its current position to its end."""

    def read(size: int) -> bytes:
        with _explaining_wrong_mode("reading"):
            data = file.read(size)
        if data is None:
            raise _build_non_blocking_error()
        if isinstance(data, str):
            raise _build_text_mode_error("read", "source")
        return data if isinstance(data, bytes) else memoryview(data).tobytes()

    return ContentPacker(read, _measure(file))


def build_unpacker(file: Writable) -> ContentUnpacker:
    """Return an unpacker that writes to `file` at its current position."""

    def write(data: memoryview) -> int:
        with _explaining_wrong_mode("writing"):
            count = file.write(bytes(data))
        # Only a raw file may take just a part. What other objects return need not be a count.
        if not isinstance(file, io.RawIOBase):
            return len(data)
        if not (count and isinstance(count, int)):
            raise _build_non_blocking_error()
        return count

    return ContentUnpacker(write)


@contextmanager
def _explaining_wrong_mode(use: str) -> Iterator[None]:
    try:
        yield
    except io.UnsupportedOperation as error:  # its message is only the method's name
        raise OSError(errno.EBADF, f"The file object is not open for {use}.") from error


def _measure(file: Any) -> int:
    """Return how many bytes are left in a file object, or 0 if that is not known.

    Seeking to the end is no general way to find out: a `GzipFile` would read all of its input.
    """
    with suppress(OSError):
        if isinstance(file, io.BytesIO):
            position = file.tell()
            return max(file.seek(0, os.SEEK_END) - file.seek(position), 0)
        if isinstance(getattr(file, "raw", file), io.FileIO):
            info = os.fstat(file.fileno())
            return max(info.st_size - int(file.tell()), 0) if stat.S_ISREG(info.st_mode) else 0
    return 0


def _build_text_mode_error(method: str, role: str) -> TypeError:
    return TypeError(f"The {role} is open in text mode. Open it in binary mode, with '{method[0]}b'.")


def _build_non_blocking_error() -> OSError:
    return BlockingIOError(errno.EAGAIN, "The file object is in non-blocking mode")
