"""Stores chunks in packs, and reads them back. Both run in a child process of the worker."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import zstandard

from hermes_tasks.snapshots.errors import DamagedObjectError, MissingObjectError
from hermes_tasks.snapshots.known_chunks import KnownChunks
from hermes_tasks.snapshots.markers import report_damage
from hermes_tasks.snapshots.pack_format import (
    MAX_CHUNK_BYTES,
    MAX_CHUNKS,
    PACK_BYTES,
    IndexEntry,
    PackBuilder,
    PackIndex,
    RecentIndexes,
    decode_chunk,
    get_pack_key,
    get_profile_tag,
    read_index,
)
from hermes_tasks.snapshots.records import ChunkRef
from hermes_tasks.snapshots.store import SnapshotStore

COMPRESSION_LEVEL = 1
PARALLEL_REQUESTS = 4
BATCH_CHUNKS = 2048
BATCH_BYTES = 8 * 1024 * 1024
RANGE_BYTES = 4 * 1024 * 1024
MAX_GAP_BYTES = 256 * 1024
"""Reading this much that is not needed takes less time than another request."""

_StoredChunks = dict[tuple[str, int], tuple[str, bytes]]
"""A pack's id and an ordinal -> the key of the object that was read, and the chunk's stored bytes."""


class PackWriter:
    """Stores the chunks that the profile does not have yet.

    A writer belongs to one transaction. A record may refer to a chunk once `flush` has returned.
    """

    def __init__(
        self, snapshot_store: SnapshotStore, profile: str | None, cache_folder: str | os.PathLike[str]
    ) -> None:
        self.written_bytes = 0
        """The size of the packs that have been stored."""
        self._store = snapshot_store
        self._profile_tag = get_profile_tag(profile)
        self._known = KnownChunks(snapshot_store, profile, cache_folder)
        self._compressor = zstandard.ZstdCompressor(level=COMPRESSION_LEVEL)
        self._open = self._start_pack()
        self._upload: tuple[PackIndex, int, Future[bool]] | None = None
        """The pack that is being stored while the next one fills, and its size."""

    def add(self, data: bytes) -> ChunkRef:
        """Return the reference to a chunk of up to `MAX_CHUNK_BYTES`, and store the chunk if it is new."""
        if len(data) > MAX_CHUNK_BYTES:
            raise ValueError(f"A chunk may have {MAX_CHUNK_BYTES} bytes, and this one has {len(data)}")
        digest = hashlib.sha256(data).digest()
        pack = self._find_pending(digest) or self._known.find(digest)
        if not pack:
            pack, compressed = self._open.pack, self._compressor.compress(data)
            # The compressor's result keeps the memory of its worst case, which a copy does not.
            stored = bytes(memoryview(compressed if len(compressed) < len(data) else data))
            self._open.add(digest, len(self._open), stored, len(data))
            if self._open.size >= PACK_BYTES or len(self._open) == MAX_CHUNKS:
                self._start_upload()
        return ChunkRef(pack=pack, hash=digest.hex())

    def reuse(self, ref: ChunkRef) -> bool:
        """Return whether a chunk that the session has had before may be referred to without adding it."""
        digest = bytes.fromhex(ref.hash)
        if ref.pack == self._open.pack or (self._upload and ref.pack == self._upload[0].pack):
            return self._find_pending(digest) == ref.pack
        return self._known.may_reuse(ref.pack, digest)

    def flush(self) -> None:
        """Return when every chunk that has been added is in the store."""
        if len(self._open):
            self._start_upload()
        self._finish_upload()
        self._known.close()

    def _find_pending(self, digest: bytes) -> str | None:
        if digest in self._open:
            return self._open.pack
        return self._upload[0].pack if self._upload and self._upload[0].find(digest) else None

    def _start_pack(self) -> PackBuilder:
        return PackBuilder(secrets.token_hex(16), self._profile_tag)

    def _start_upload(self) -> None:
        self._finish_upload()
        key, data = get_pack_key(self._store, self._open.pack), self._open.encode()
        self._open = self._start_pack()
        executor = ThreadPoolExecutor(1, "pack-upload")
        self._upload = PackIndex(key, data), len(data), executor.submit(self._store.bucket.create, key, data)
        executor.shutdown(wait=False)

    def _finish_upload(self) -> None:
        if self._upload:
            index, size, future = self._upload
            future.result()  # after a failure, every later `flush` raises it again
            self._upload = None
            self.written_bytes += size
            self._known.add_pack(index)


class _Chunk(NamedTuple):
    pack: PackIndex
    entry: IndexEntry


class _Batch(NamedTuple):
    chunks: list[_Chunk]
    ranges: list[Future[_StoredChunks]]


class PackReader:
    """Reads chunks, and checks each against its hash. Any method may raise `DamagedObjectError`."""

    def __init__(self, snapshot_store: SnapshotStore) -> None:
        self._store = snapshot_store
        self._indexes = RecentIndexes()
        self._decompressor = zstandard.ZstdDecompressor()

    def read(self, ref: ChunkRef) -> bytes:
        (data,) = self.read_many([ref])
        return data

    def read_many(self, refs: Iterable[ChunkRef]) -> Iterator[bytes]:
        """Yield the chunks in order. `refs` is read up to twice `BATCH_CHUNKS` ahead, in this thread."""
        executor = ThreadPoolExecutor(PARALLEL_REQUESTS, "pack-download")
        try:
            current = None
            for chunks in self._split(iter(refs), executor):
                ranges = [executor.submit(self._read_range, *it) for it in _merge_ranges(chunks)]
                if current:
                    yield from self._decode(current)
                current = _Batch(chunks, ranges)
            if current:
                yield from self._decode(current)
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def _split(self, refs: Iterator[ChunkRef], executor: ThreadPoolExecutor) -> Iterator[list[_Chunk]]:
        """Look the chunks up, and yield them in batches of bounded size."""
        while window := list(islice(refs, BATCH_CHUNKS)):
            chunks: list[_Chunk] = []
            size = 0
            indexes: dict[str, PackIndex] = {}
            packs = iter(dict.fromkeys(ref.pack for ref in window))
            for ref in window:
                if ref.pack not in indexes:
                    group = list(islice(packs, 2 * PARALLEL_REQUESTS))
                    load = executor.map if len(group) > 1 else map
                    indexes.update(zip(group, load(self._get_index, group), strict=True))
                index = indexes[ref.pack]
                chunks.append(_Chunk(index, index.require(bytes.fromhex(ref.hash))))
                size += chunks[-1].entry.length
                if size >= BATCH_BYTES:
                    yield chunks
                    chunks, size = [], 0
            if chunks:
                yield chunks

    def _decode(self, batch: _Batch) -> Iterator[bytes]:
        found = {name: it for future in batch.ranges for name, it in future.result().items()}
        for index, entry in batch.chunks:
            key, stored = found[index.pack, entry.ordinal]
            try:
                data = decode_chunk(self._decompressor, key, entry, stored)
            except DamagedObjectError:
                report_damage(self._store, index.pack)
                raise
            yield data

    def _read_range(self, index: PackIndex, entries: list[IndexEntry]) -> _StoredChunks:
        """Return the stored bytes of chunks that are close together, and sorted by their offsets."""
        while True:
            start, end = entries[0].offset, entries[-1].offset + entries[-1].length
            try:
                data = self._store.bucket.read(index.key, len(index.data) + start, end - start)
            except MissingObjectError:  # a collection may have rewritten the pack, which keeps its order
                index = self._indexes.put(self._read_index(index.pack))
                entries = [index.require(entry.digest) for entry in entries]
                continue
            return {
                (index.pack, it.ordinal): (index.key, data[it.offset - start : it.offset - start + it.length])
                for it in entries
            }

    def _get_index(self, pack: str) -> PackIndex:
        return self._indexes.get(pack, self._read_index)

    def _read_index(self, pack: str) -> PackIndex:
        try:
            return read_index(self._store, pack)
        except DamagedObjectError:
            report_damage(self._store, pack)
            raise


def _merge_ranges(chunks: list[_Chunk]) -> Iterator[tuple[PackIndex, list[IndexEntry]]]:
    """Group chunks so that each group can be read with one request."""
    by_pack: defaultdict[PackIndex, set[IndexEntry]] = defaultdict(set)
    for index, entry in chunks:
        by_pack[index].add(entry)
    for index, entries in by_pack.items():
        group: list[IndexEntry] = []
        for entry in sorted(entries, key=lambda entry: entry.ordinal):
            if group and (
                entry.offset - group[-1].offset - group[-1].length > MAX_GAP_BYTES
                or entry.offset - group[0].offset >= RANGE_BYTES
            ):
                yield index, group
                group = []
            group.append(entry)
        yield index, group
