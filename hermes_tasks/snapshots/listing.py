"""Reads and validates the listing that a guest sends of a tree, and cuts the files' content into chunks.

The guest is not trusted. A listing that passes describes a well-formed tree within the limits, whose content
the guest has itself sent: now, or in an earlier listing of the same copy.
"""

import marshal
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import IO, TYPE_CHECKING, NamedTuple

from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol import trees
from hermes_tasks.protocol.trees import (
    BLOCK_BYTES,
    CHUNK_BYTES,
    EXTENT_HEADER,
    FILE,
    FOLDER,
    SEPARATOR,
    STATUS,
    SYMLINK,
    is_valid_name,
    read_exactly,
)
from hermes_tasks.snapshots.manifest import CHUNK, Entry
from hermes_tasks.snapshots.stat_cache import KnownFile

if TYPE_CHECKING:
    import sqlite3

MAX_TREE_BYTES = 2**40
MAX_METADATA_BYTES = 2**30
"""For the paths, the symlinks' targets and the lists of chunks together."""
_MAX_LINKS_IN_MEMORY_BYTES = 8 * 1024 * 1024
_ZEROS = bytes(BLOCK_BYTES)
_OTHER_KINDS = (FOLDER, trees.FIFO, trees.SOCKET, trees.UNREADABLE, trees.EXCLUDED)

Listed = tuple[Entry, int, bytes]
"""An entry, with its flags and its stamp."""
StoreChunk = Callable[[bytes], tuple[bytes, bytes]]
"""Takes a chunk, and returns its hash and the id of its pack."""


class ListingLimits(NamedTuple):
    """How large a tree may be. Holes do not count, and each file counts as at least one block."""

    entries: int = trees.MAX_ENTRIES
    content_bytes: int = MAX_TREE_BYTES
    chunk_bytes: int = MAX_TREE_BYTES
    """For the chunks that are sent, with the holes in them."""
    metadata_bytes: int = MAX_METADATA_BYTES


class TreeTooLargeError(CallFailedError):
    """A tree is past one of its `ListingLimits`."""

    def __init__(self, excess: str) -> None:
        super().__init__("limit_exceeded", f"The folder is too large to keep: it has {excess}.")


class InvalidListingError(CallFailedError):
    """A guest sent something that no correct guest sends."""

    def __init__(self, problem: str) -> None:
        super().__init__("tool_failed", f"The environment's list of files was refused, because {problem}.")


class ListingReader:
    """Iterates over a listing. `known` are the files that the guest was told it need not send.

    Without `store_chunk`, the listing is one without content, as after a restore.
    """

    def __init__(
        self,
        source: IO[bytes],
        limits: ListingLimits,
        store_chunk: StoreChunk | None,
        known: Iterable[KnownFile] = (),
    ) -> None:
        self.keeps_owners = False
        """Whether the guest lists and restores owners. It is known when the iteration ends."""
        self._source = source
        self._limits = limits
        self._store_chunk = store_chunk
        self._known = iter(known)
        self._links = _LinkTable()
        self._content_bytes = self._chunk_bytes = 0
        # The content that has arrived for the next entry.
        self._end = self._blocks = self._sent_bytes = 0
        self._chunk: bytes | bytearray = b""
        self._chunk_index = 0
        self._data, self._packs = bytearray(), bytearray()

    def __iter__(self) -> Iterator[Listed]:
        source, limits = self._source, self._limits
        folders, previous, count, metadata_bytes = [b""], b"", 0, 0
        while (kind := read_exactly(source, 1)) != trees.END:
            if kind == trees.EXTENT:
                self._read_extent()
                continue
            header = kind + read_exactly(source, STATUS.size - 1)
            _, flags, depth, name_size, mode, uid, gid, size, mtime, _, _ = STATUS.unpack(header)
            name, stamp = read_exactly(source, name_size), header[trees.STAMP_OFFSET :]
            if depth >= len(folders) or not is_valid_name(name) or mode > 0o7777:
                raise InvalidListingError("it has an invalid entry")
            path = folders[depth] + name
            if path <= previous:
                raise InvalidListingError("it is out of order")
            if len(path) > trees.MAX_PATH_BYTES and kind not in (trees.UNREADABLE, trees.EXCLUDED):
                raise InvalidListingError("a path is too long")
            del folders[depth + 1 :]
            if kind == FILE:
                entry = self._finish_file((path, FILE, mode, uid, gid, mtime, size), flags, stamp)
            else:
                mode, target = (0o777 if kind == SYMLINK else mode), self._take_target(kind)
                entry = Entry(path, kind, mode, uid, gid, mtime, 0, 0, target, b"", b"")
                if kind == FOLDER:
                    folders.append(path + SEPARATOR)
            if self._end:
                self._end = self._blocks = self._sent_bytes = self._chunk_index = 0
                self._chunk, self._data, self._packs = b"", bytearray(), bytearray()
            previous, count = path, count + 1
            metadata_bytes += len(path) + len(entry.data) + len(entry.link)
            if count > limits.entries:
                raise TreeTooLargeError(f"over {limits.entries:,} files and folders")
            if metadata_bytes > limits.metadata_bytes:
                raise TreeTooLargeError(f"over {limits.metadata_bytes >> 20:,} MiB of paths and links")
            yield entry, flags, stamp
        if self._end:
            raise InvalidListingError("it has content without a file")
        self.keeps_owners = read_exactly(source, 1) == b"\1"

    def _read_extent(self) -> None:
        offset, length = EXTENT_HEADER.unpack(read_exactly(self._source, EXTENT_HEADER.size))
        index, start = divmod(offset, CHUNK_BYTES)
        if not self._end <= offset < trees.MAX_FILE_BYTES or not 0 < length <= CHUNK_BYTES - start:
            raise InvalidListingError("a file's content is out of order")
        self._sent_bytes += length
        self._charge(length if length > BLOCK_BYTES else BLOCK_BYTES)
        if index != self._chunk_index:
            self._finish_chunk(CHUNK_BYTES)
            self._chunk_index = index
        data, self._end = read_exactly(self._source, length), offset + length
        if start:
            self._chunk = self._chunk if isinstance(self._chunk, bytearray) else bytearray(self._chunk)
            self._chunk += bytes(start - len(self._chunk)) + data
        else:
            self._chunk = data

    def _finish_chunk(self, size: int) -> None:
        chunk, self._chunk = self._chunk, b""
        if not chunk:
            return
        if self._store_chunk is None:
            raise InvalidListingError("it has content that was not asked for")
        self._chunk_bytes += size
        if self._chunk_bytes > self._limits.chunk_bytes:
            raise TreeTooLargeError(f"over {self._limits.chunk_bytes >> 20:,} MiB in its files")
        chunk = bytes(chunk).ljust(size, b"\0")
        if blocks := sum([-((start - end) // BLOCK_BYTES) for start, end in find_data_ranges(chunk)]):
            digest, pack = self._store_chunk(chunk)
            self._data += CHUNK.pack(self._chunk_index, digest)
            self._packs += pack
            self._blocks += blocks

    def _finish_file(
        self, head: tuple[bytes, bytes, int, int, int, int, int], flags: int, stamp: bytes
    ) -> Entry:
        size = head[6]
        is_without_content = flags & (trees.IS_KNOWN | trees.IS_REPEATED | trees.IS_FOREIGN)
        if not self._end <= size <= trees.MAX_FILE_BYTES or (self._end and is_without_content):
            raise InvalidListingError("a file's size does not match its content")
        if flags & trees.IS_KNOWN:
            _, _, blocks, data, packs = self._find_known(head[0], stamp)
            entry = Entry._make((*head, blocks, data, b"", packs))
        else:
            self._finish_chunk(min(CHUNK_BYTES, size - self._chunk_index * CHUNK_BYTES))
            entry = Entry._make((*head, self._blocks, bytes(self._data), b"", bytes(self._packs)))
        if (
            flags & (trees.HAS_LINKS | trees.IS_REPEATED)
            and self._store_chunk
            and not flags & trees.IS_FOREIGN
        ):
            first = self._links.setdefault(stamp, entry)
            if first is not entry and (flags & trees.IS_REPEATED or first.data == entry.data):
                if 0 < self._sent_bytes <= trees.MAX_RESENT_BYTES:  # a further link takes no space
                    self._charge(-max(self._sent_bytes, BLOCK_BYTES))
                return first._replace(path=entry.path, link=first.path)
            if flags & trees.IS_REPEATED:
                raise InvalidListingError("a hard link has no earlier file")
        if flags & trees.IS_KNOWN:
            self._charge(entry.blocks * BLOCK_BYTES)
        return entry

    def _find_known(self, path: bytes, stamp: bytes) -> KnownFile:
        for row in self._known:
            if row[0] >= path:
                if row[0] == path and row[1] == stamp:
                    return row
                break
        raise InvalidListingError("it leaves out a file that was not sent before")

    def _take_target(self, kind: bytes) -> bytes:
        """Check an entry that is no file, and return its target if it is a symlink."""
        if kind != SYMLINK:
            if kind not in _OTHER_KINDS or (self._end and kind != trees.UNREADABLE):
                raise InvalidListingError("it has an invalid entry")
            return b""
        target = bytes(self._chunk)
        if not 0 < len(target) == self._end <= trees.MAX_TARGET_BYTES or 0 in target:
            raise InvalidListingError("a symlink has an invalid target")
        return target

    def _charge(self, size: int) -> None:
        self._content_bytes += size
        if self._content_bytes > self._limits.content_bytes:
            raise TreeTooLargeError(f"over {self._limits.content_bytes >> 20:,} MiB in its files")


class _LinkTable:
    """The first entry with each stamp. Package managers link every file to a cache, so it can be large."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}
        self._size = 0

    def setdefault(self, stamp: bytes, entry: Entry) -> Entry:
        if first := self._entries.get(stamp):
            return first
        if self._size < _MAX_LINKS_IN_MEMORY_BYTES:
            self._entries[stamp] = entry
            self._size += 600 + len(entry.path) + len(entry.data) + len(entry.packs)
            return entry
        row = (stamp, marshal.dumps(tuple(entry)))
        if self._overflow.execute("INSERT OR IGNORE INTO links VALUES (?, ?)", row).rowcount:
            return entry
        (found,) = self._overflow.execute("SELECT entry FROM links WHERE stamp = ?", (stamp,)).fetchone()
        return Entry._make(marshal.loads(found))

    @cached_property
    def _overflow(self) -> "sqlite3.Connection":
        import sqlite3

        database = sqlite3.connect("")  # a temporary file
        database.execute("CREATE TABLE links (stamp BLOB PRIMARY KEY, entry BLOB)")
        return database


def find_data_ranges(chunk: bytes) -> list[tuple[int, int]]:
    """Return the start and the end of each run of blocks that are not all zeros."""
    ranges, start = [], 0
    first_bytes = chunk[::BLOCK_BYTES]
    block = first_bytes.find(0)
    while block >= 0:
        offset = block * BLOCK_BYTES
        if chunk.startswith(_ZEROS[: len(chunk) - offset], offset):
            if offset > start:
                ranges.append((start, offset))
            start = offset + BLOCK_BYTES
        block = first_bytes.find(0, block + 1)
    if start < len(chunk):
        ranges.append((start, len(chunk)))
    return ranges
