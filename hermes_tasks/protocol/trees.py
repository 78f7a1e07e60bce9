"""The records that the requests `scan_tree` and `restore_tree` exchange on their byte channel.

Every stream has one order: a folder comes before its contents, and the names in a folder are sorted as bytes.
A record has a depth and a name, never a path, so it cannot name anything outside the tree. In memory, a path
is its names joined by `SEPARATOR`, with which paths compare in that same order.

In a scan, the worker first sends the files that it knows, in `KNOWN` blocks, and then an empty block. The
guest meanwhile sends a listing: a `STATUS` and a name for each entry, then `END`, and a byte that is 1 if it
keeps owners. The content of a file or the target of a symlink comes before its entry, as `EXTENT` records.
What lies between extents is zeros.

In a restore, the worker sends steps. Each is an action's byte and one or two entries, and a new file's
extents follow it up to `END`. After the last step comes `COMMIT`. The guest then changes the folder, and
sends a listing without content.
"""

from __future__ import annotations

import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

SEPARATOR = b"\0"
CHUNK_BYTES = 1024 * 1024
"""Files are stored in chunks of this size. No extent crosses from one chunk into the next."""
BLOCK_BYTES = 4096
"""An aligned run of this many zeros is restored as a hole. It is also the least that an entry occupies."""
MAX_ENTRIES = 5_000_000
MAX_NAME_BYTES = 1023
MAX_PATH_BYTES = 32 * 1024
MAX_TARGET_BYTES = 4095
MAX_FILE_BYTES = 2**50
MAX_RESENT_BYTES = 64 * 1024
"""A file up to this size is sent again for each hard link, which keeps the guest's table of links small."""

STATUS = struct.Struct(">cBHHHIIQqqQ")
"""Kind, flags, depth, length of the name, mode, owner, group, and then the fields of `STAMP`."""
STAMP = struct.Struct(">QqqQ")
"""Size, modification time, change time and inode. A file whose stamp is the same has not changed."""
STAMP_OFFSET = STATUS.size - STAMP.size
EXTENT_HEADER = struct.Struct(">QI")
"""It follows the byte `EXTENT`, and has the offset and the length of the data."""
KNOWN = struct.Struct(">II")
"""The sizes of a block's two parts: its paths, joined by slashes, and their stamps."""

FILE, FOLDER, SYMLINK, FIFO = b"f", b"d", b"l", b"p"
"""The kinds of entry that a tree can hold."""
SOCKET, UNREADABLE, EXCLUDED = b"s", b"u", b"x"
"""The kinds that only a listing has. A restore never touches the last two."""
EXTENT, END = b"+", b"."

IS_KNOWN = 1
"""The file has the stamp that the worker knows, so its content was not sent."""
IS_RACY = 2
"""The file could change without getting another stamp, so the next scan must read it again."""
HAS_LINKS = 4
IS_REPEATED = 8
"""The file's content was sent with an earlier hard link."""
IS_FOREIGN = 16
"""The entry is not the session's, but comes from a container's image, say. Its content was not sent."""

ENTER, UPDATE = b"E", b"U"
"""Keep a folder or a file, and set its attributes. These steps have the old entry, and then the new one."""
REMOVE, CHECK = b"R", b"C"
"""Remove an entry with all that it holds. A `CHECK` follows for each entry inside."""
ADD, LINK = b"A", b"L"
"""Create an entry or a hard link."""
TARGET_SIZE = struct.Struct(">H")
"""It follows a new symlink or hard link, and is followed by the target or the path of the shared file."""
COMMIT = b"!"
_SLASH = ord("/")


def read_exactly(source: IO[bytes], size: int) -> bytes:
    """Read `size` bytes from a buffered stream, or raise `EOFError`."""
    data = source.read(size)
    if len(data) != size:
        raise EOFError
    return data


def is_valid_name(name: bytes) -> bool:
    has_separator = _SLASH in name or 0 in name  # a search for a number is several times faster
    return 0 < len(name) <= MAX_NAME_BYTES and name not in (b".", b"..") and not has_separator


def show_path(path: bytes) -> str:
    """Return a path as users see it. Bytes that are not UTF-8 become surrogates, as in `os.listdir`."""
    return path.replace(SEPARATOR, b"/").decode("utf-8", "surrogateescape")
