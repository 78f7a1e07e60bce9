"""Writes and reads manifests. A manifest lists a tree's entries in the order of `protocol/trees.py`.

The list is cut into chunks after entries that their paths select, so an edit changes only the chunk that it
is in. The references to those chunks are cut into index chunks in the same way, level by level, until one
chunk is left. The first byte of a chunk is its level, which is 0 for entries.
"""

import hashlib
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from hermes_tasks.protocol.trees import FILE, SEPARATOR
from hermes_tasks.snapshots.errors import DamagedObjectError
from hermes_tasks.snapshots.records import ChunkRef, Tree

CHUNK = struct.Struct(">I32s")
"""One chunk of a file: its position, counted in chunks, and its hash. Chunks of zeros are not listed."""
PACK_ID_BYTES = 16
EMPTY_DIGEST = hashlib.sha256().hexdigest()
_EMPTY_MANIFEST = ChunkRef(pack="", hash=EMPTY_DIGEST)
_HEADER = struct.Struct(">cHHHIIqQQIH")
"""Kind, depth, length of the name, mode, owner, group, time, size, blocks, and the next two lengths."""
_REF = struct.Struct(f">{PACK_ID_BYTES}s32s")
_ENTRIES_PER_CHUNK, _REFS_PER_CHUNK = 128, 64
"""Both are averages."""
_MAX_CHUNK_BYTES = 128 * 1024


class Entry(NamedTuple):
    """A file, a folder, a symlink or a FIFO in a tree."""

    path: bytes
    kind: bytes
    mode: int
    uid: int
    gid: int
    """The owner and the group are 0 unless the guest is root in a container."""
    mtime: int
    size: int
    blocks: int
    """How many of a file's blocks are not all zeros."""
    data: bytes
    """A symlink's target, or a file's chunks as `CHUNK` records."""
    link: bytes
    """The path of an earlier entry that is the same file, if this is a further hard link."""
    packs: bytes
    """The id of the pack that holds each of a file's chunks. It is no part of the tree's digest."""


class ChunkReader(Protocol):
    """The part of `PackReader` that reading a manifest needs."""

    def read_many(self, refs: Iterable[ChunkRef]) -> Iterator[bytes]: ...


class ManifestWriter:
    """Builds a manifest from entries that are added in order. `store_chunk` stores each finished chunk."""

    def __init__(self, store_chunk: Callable[[bytes], ChunkRef]) -> None:
        self._store_chunk = store_chunk
        self._digest = hashlib.sha256()
        self._levels = [bytearray()]
        """The unfinished chunk of each level."""
        self._size = self._entries = 0

    def add(self, entry: Entry) -> None:
        path, kind, mode, uid, gid, mtime, size, blocks, data, link, packs = entry
        name, depth = path.rpartition(SEPARATOR)[2], path.count(SEPARATOR)
        header = _HEADER.pack(
            kind, depth, len(name), mode, uid, gid, mtime, size, blocks, len(data), len(link)
        )
        record = b"".join((header, name, data, link))
        self._digest.update(record)
        self._entries += 1
        if not link:
            self._size += size
        pending = self._levels[0]
        pending += record
        pending += packs
        if len(pending) > _MAX_CHUNK_BYTES or zlib.crc32(path) % _ENTRIES_PER_CHUNK == 0:
            self._cut(0)

    def finish(self, path: str, skipped: list[str]) -> Tree:
        manifest, level = _EMPTY_MANIFEST, 0
        while self._entries:
            pending = self._levels[level]
            if level and level == len(self._levels) - 1 and len(pending) == _REF.size:
                (manifest,) = parse_refs(bytes(pending))
                break
            self._cut(level)
            level += 1
        digest = self._digest.hexdigest()
        return Tree(
            manifest=manifest,
            digest=digest,
            size=self._size,
            entries=self._entries,
            path=path,
            skipped=skipped,
        )

    def _cut(self, level: int) -> None:
        """Store what a level holds, and refer to it from the level above."""
        pending, self._levels[level] = self._levels[level], bytearray()
        if level + 1 == len(self._levels):
            self._levels.append(bytearray())
        step = _MAX_CHUNK_BYTES - _MAX_CHUNK_BYTES % _REF.size
        for start in range(0, len(pending), step):
            ref = self._store_chunk(bytes([level]) + pending[start : start + step])
            digest, above = bytes.fromhex(ref.hash), self._levels[level + 1]
            above += bytes.fromhex(ref.pack) + digest
            # Each level has at most half the chunks of the one below, since a chunk has two references.
            is_boundary = digest[0] % _REFS_PER_CHUNK == 0 and len(above) > _REF.size
            if is_boundary or len(above) >= step:
                self._cut(level + 1)


def iter_entries(
    reader: ChunkReader, tree: Tree, on_chunk: Callable[[ChunkRef], object] = lambda _: None
) -> Iterator[Entry]:
    """Yield a tree's entries in order. `on_chunk` is called with each chunk of the manifest itself."""
    digest, folders = hashlib.sha256(), [b""]
    unread = bytearray()
    needed = 0
    for chunk in _iter_leaves(reader, [tree.manifest] if tree.entries else [], on_chunk):
        unread += chunk
        if len(unread) < needed:
            continue
        data, start, needed = bytes(unread), 0, 0
        while len(data) - start >= _HEADER.size:
            kind, depth, name_size, *attributes, data_size, link_size = _HEADER.unpack_from(data, start)
            name_end = start + _HEADER.size + name_size
            data_end = name_end + data_size
            link_end = data_end + link_size
            end = link_end + (data_size // CHUNK.size * PACK_ID_BYTES if kind == FILE else 0)
            if end > len(data):
                needed = end - start
                break
            if depth >= len(folders):
                raise _build_damage_error(tree)
            digest.update(data[start:link_end])
            path = folders[depth] + data[name_end - name_size : name_end]
            folders[depth + 1 :] = [path + SEPARATOR]
            parts = data[name_end:data_end], data[data_end:link_end], data[link_end:end]
            yield Entry._make((path, kind, *attributes, *parts))
            start = end
        del unread[:start]
    if unread or digest.hexdigest() != tree.digest:
        raise _build_damage_error(tree)


def iter_chunk_refs(reader: ChunkReader, tree: Tree) -> Iterator[ChunkRef]:
    """Yield every chunk that a tree needs, including the manifest's own. A chunk may be yielded again."""
    own: list[ChunkRef] = []
    for entry in iter_entries(reader, tree, own.append):
        while own:
            yield own.pop()
        if entry.kind == FILE and not entry.link:
            yield from iter_file_refs(entry.data, entry.packs)
    yield from own


def iter_file_refs(data: bytes, packs: bytes) -> Iterator[ChunkRef]:
    """Yield the chunks of a file, given those two fields of its entry."""
    for index, (_, digest) in enumerate(CHUNK.iter_unpack(data)):
        pack = packs[index * PACK_ID_BYTES : (index + 1) * PACK_ID_BYTES]
        yield ChunkRef(pack=pack.hex(), hash=digest.hex())


def _iter_leaves(
    reader: ChunkReader, refs: list[ChunkRef], on_chunk: Callable[[ChunkRef], object]
) -> Iterator[bytes]:
    # The chunks are read before any is used, so that no request to the store stays open meanwhile.
    for start in range(0, len(refs), _REFS_PER_CHUNK):
        batch = refs[start : start + _REFS_PER_CHUNK]
        for ref, chunk in zip(batch, list(reader.read_many(batch)), strict=True):
            on_chunk(ref)
            if chunk[0]:
                yield from _iter_leaves(reader, parse_refs(chunk[1:]), on_chunk)
            else:
                yield chunk[1:]


def build_empty_tree() -> Tree:
    """Return the tree of an empty folder, which needs no chunk."""
    return Tree(manifest=_EMPTY_MANIFEST, digest=EMPTY_DIGEST, size=0, entries=0, path="")


def pack_refs(refs: Iterable[ChunkRef]) -> bytes:
    return b"".join([bytes.fromhex(ref.pack + ref.hash) for ref in refs])


def parse_refs(data: bytes) -> list[ChunkRef]:
    return [ChunkRef(pack=pack.hex(), hash=digest.hex()) for pack, digest in _REF.iter_unpack(data)]


def _build_damage_error(tree: Tree) -> DamagedObjectError:
    return DamagedObjectError(f"packs/{tree.manifest.pack}", "holds a manifest that does not match its tree")
