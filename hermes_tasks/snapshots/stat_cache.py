"""The stat cache: the chunks that each file of one copy had when it had a certain stamp.

A row is true by itself, whoever saves or restores the copy afterwards, because any change to a file gives it
a new change time. A missing, old or damaged cache therefore only causes files to be read again.

The file is a spool of rows, the chunks of the latest manifest, and a trailer with a checksum.
"""

import os
import secrets
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from hermes_tasks.protocol.trees import KNOWN
from hermes_tasks.snapshots.manifest import Entry, pack_refs, parse_refs
from hermes_tasks.snapshots.records import ChunkRef
from hermes_tasks.snapshots.spool import SpoolWriter, read_blocks, read_rows

KnownFile = tuple[bytes, bytes, int, bytes, bytes]
"""A path, a stamp, and the `blocks`, `data` and `packs` of that file's entry."""
_TRAILER = struct.Struct(">4sdII")
"""The format, the session's deletion time, the size of the manifest's references, and the checksum."""
_FORMAT = b"hsc1"


class StatCache:
    """Reads a cache. It is empty if it was written before the session's latest deletion, `deleted_at`."""

    def __init__(self, path: Path, deleted_at: float) -> None:
        self.manifest_refs: list[ChunkRef] = []
        self.checksum: int | None = None
        self._file: IO[bytes] | None = None
        with suppress(OSError, struct.error):
            file = path.open("rb")
            try:
                self._load(file, deleted_at)
            finally:
                if self._file is None:
                    file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    def __iter__(self) -> Iterator[KnownFile]:
        return read_rows(self._file) if self._file else iter(())

    def encode_for_guest(self, is_usable: Callable[[KnownFile], bool] | None) -> Iterator[bytes]:
        """Yield the `KNOWN` blocks, which have only the paths and stamps that the guest itself has sent."""
        for block in read_blocks(self._file) if self._file else ():
            if rows := list(filter(is_usable, block)):
                paths, stamps = b"/".join([row[0] for row in rows]), b"".join([row[1] for row in rows])
                yield KNOWN.pack(len(paths), len(stamps)) + paths + stamps
        yield KNOWN.pack(0, 0)

    def _load(self, file: IO[bytes], deleted_at: float) -> None:
        end = file.seek(-_TRAILER.size, os.SEEK_END)
        name, written_after, refs_size, expected = _TRAILER.unpack(file.read())
        file.seek(0)
        checksum = 0
        while data := file.read(min(end - file.tell(), 1 << 20)):
            checksum = zlib.crc32(data, checksum)
        if (name, written_after, expected) == (_FORMAT, deleted_at, zlib.crc32(b"%d" % refs_size, checksum)):
            file.seek(end - refs_size)
            self.manifest_refs, self.checksum, self._file = parse_refs(file.read(refs_size)), expected, file


class StatCacheWriter:
    """Writes a cache, which replaces the old one at `commit`. Errors of the disk are ignored."""

    def __init__(self, path: Path, deleted_at: float) -> None:
        self._path = path
        self._deleted_at = deleted_at
        self._temporary = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
        self._file: IO[bytes] | None = None
        self._spool: SpoolWriter | None = None
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            with suppress(OSError):
                self._temporary.unlink()

    def add(self, entry: Entry, stamp: bytes) -> None:
        if not self._has_failed:
            try:
                row = (entry.path, stamp, entry.blocks, entry.data, entry.packs)
                (self._spool or self._open()).add(row, len(entry.path) + len(entry.data))
            except OSError:
                self._has_failed = True

    def commit(self, manifest_refs: list[ChunkRef], old_checksum: int | None = None) -> None:
        with suppress(OSError):
            if self._has_failed or not manifest_refs:
                self._path.unlink()
                return
            spool, refs = self._spool or self._open(), pack_refs(manifest_refs)
            assert self._file is not None
            spool.finish()
            checksum = zlib.crc32(b"%d" % len(refs), zlib.crc32(refs, spool.checksum))
            if checksum == old_checksum:
                os.utime(self._path)  # which shows that it is still in use
                return
            self._file.write(refs + _TRAILER.pack(_FORMAT, self._deleted_at, len(refs), checksum))
            self._file.close()
            self._temporary.replace(self._path)

    def _open(self) -> SpoolWriter:
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        self._file = self._temporary.open("xb")
        self._spool = SpoolWriter(self._file)
        return self._spool
