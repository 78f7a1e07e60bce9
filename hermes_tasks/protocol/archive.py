"""The archive format of transfers. The client and the guest each write it (`packing.py`) and read it
(`unpacking.py`).

An archive is a stream of records. A record has a header (kind, mode, length of the name, size, modification
time), a name and, for a file or a symlink, `size` bytes of data. The first record gives the total size and
the source's path. A folder's entries follow the folder, up to an `END` record. An entry's name is never a
path, so no record can choose where it is written.

If a file's size is `UNKNOWN_SIZE`, its data follows in `PIECE` records, of which the last is empty. `CONTENT`
is such a file with no mode and no time.

`tarfile` is not used, because it buffers whatever a header claims and cannot be fed one chunk at a time.
"""

from __future__ import annotations

import errno
import os
import re
import struct

HEADER = struct.Struct(">cHHQq")
TOTAL, FILE, FOLDER, END, LINK = b"T", b"F", b"D", b"E", b"L"
CONTENT, PIECE = b"C", b"+"
SPECIAL, SENSITIVE = b"P", b"S"
"""These stand for entries that the sender has left out."""
UNKNOWN_SIZE = 2**64 - 1
CHUNK_BYTES = 512 * 1024
MAX_DEPTH = 128
MAX_ENTRIES = 1_000_000
MAX_LINK_BYTES = 4096
MAX_READ_BYTES = 256 * 1024 * 1024
"""The limit of `read_bytes`, which holds the whole file in the gateway's memory."""
STAGING_NAME = re.compile(r"\.hermes-[0-9a-f]{12}\.part")
_MAX_NANOSECONDS = 2**63 - 1


class ArchiveError(Exception):
    """A transfer failed. The message is shown to whoever asked for the transfer."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.errno = code


def encode_record(kind: bytes, name: str = "", mode: int = 0, size: int = 0, mtime_ns: int = 0) -> bytes:
    encoded = os.fsencode(name)
    if abs(mtime_ns) > _MAX_NANOSECONDS:
        mtime_ns = _MAX_NANOSECONDS if mtime_ns > 0 else -_MAX_NANOSECONDS
    return HEADER.pack(kind, mode & 0o777, len(encoded), size, mtime_ns) + encoded


def build_os_error(code: int, path: str) -> OSError:
    """Return the `OSError` that a system call on `path` would raise with this errno."""
    return OSError(code, os.strerror(code), path)


def build_too_large_error(max_bytes: int) -> ArchiveError:
    return ArchiveError(f"The file has over {max_bytes >> 20} MiB. Use download for it.", errno.EFBIG)


def describe_error(error: ArchiveError | OSError) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    path = error.filename2 or error.filename
    return f"{error.strerror}: {path}" if path else error.strerror


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ArchiveError(f"A transfer can be at most {MAX_DEPTH} folders deep.", errno.ENAMETOOLONG)
