"""The format of a pack: a header, an index that is sorted by hash, and the chunks in the order of writing.

A new pack is the object `packs/<id>`. When a collection drops some of its chunks, the others move to
`repacked/<id>/<generation>`, so the references in manifests stay valid. The highest generation is the pack.
"""

import hashlib
import re
import struct
import threading
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import zstandard

from hermes_tasks.snapshots.errors import DamagedObjectError, MissingObjectError
from hermes_tasks.snapshots.store import SnapshotStore

MAX_CHUNK_BYTES = 1024 * 1024
MAX_CHUNKS = 8192
PACK_BYTES = 16 * 1024 * 1024
PACK_ID = re.compile(r"[0-9a-f]{32}")
NO_PROFILE = bytes(16)
_MAGIC = b"htpack\x00\x01"
_HEADER = struct.Struct(">32s8s16s16sI")
"""The SHA-256 of the rest of the header and the index, `_MAGIC`, the id, the profile's tag, the count."""
_ENTRY = struct.Struct(">32sHIII")
_FIRST_READ_BYTES = 32 * 1024
_CACHED_INDEX_BYTES = 8 * 1024 * 1024
_INDEX_OVERHEAD_BYTES = 600


class IndexEntry(NamedTuple):
    """Describes one chunk of a pack."""

    digest: bytes
    ordinal: int
    """The chunk's position in the pack as it was first written. It is the same in every generation."""
    offset: int
    """Counted from the end of the index."""
    length: int
    """The stored bytes. They are compressed unless this equals `size`."""
    size: int


class PackIndex:
    """A pack's header and index. They stay encoded, which makes them compact and quick to load."""

    def __init__(self, key: str, data: bytes) -> None:
        """Parse the start of the object `key`, or raise `DamagedObjectError`."""
        self.key = key
        self.data = data[: _get_index_size(key, data)]
        checksum, _, pack, profile_tag, _ = _HEADER.unpack_from(data)
        self.pack: str = pack.hex()
        self.profile_tag: bytes = profile_tag
        self._first_bytes = self.data[_HEADER.size :: _ENTRY.size]
        """The first byte of each hash, which narrows a search to a few entries."""
        if checksum != hashlib.sha256(self.data[32:]).digest() or self.pack not in key.split("/"):
            raise DamagedObjectError(key)

    @property
    def pack_size(self) -> int:
        return len(self.data) + sum(entry.length for entry in self)

    @property
    def ordinals(self) -> int:
        """An integer with a bit for each chunk."""
        return sum(1 << entry.ordinal for entry in self)

    def __len__(self) -> int:
        return len(self._first_bytes)

    def __iter__(self) -> Iterator[IndexEntry]:
        return map(IndexEntry._make, _ENTRY.iter_unpack(self.data[_HEADER.size :]))

    def find(self, digest: bytes) -> IndexEntry | None:
        first, end = bisect_left(self._first_bytes, digest[0]), bisect_right(self._first_bytes, digest[0])
        start = self.data.find(digest, _HEADER.size + first * _ENTRY.size, _HEADER.size + end * _ENTRY.size)
        if start < 0 or (start - _HEADER.size) % _ENTRY.size:
            return None
        return IndexEntry._make(_ENTRY.unpack_from(self.data, start))

    def require(self, digest: bytes) -> IndexEntry:
        if entry := self.find(digest):
            return entry
        raise DamagedObjectError(self.key, "lacks a chunk")


class PackBuilder:
    """Collects stored chunks, and encodes them as one pack."""

    def __init__(self, pack: str, profile_tag: bytes) -> None:
        self.pack = pack
        self.size = 0
        self._profile_tag = profile_tag
        self._entries: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    def add(self, digest: bytes, ordinal: int, stored: bytes, size: int) -> None:
        self._entries[digest] = _ENTRY.pack(digest, ordinal, self.size, len(stored), size)
        self._chunks.append(stored)
        self.size += len(stored)

    def encode(self) -> bytes:
        header = _HEADER.pack(b"", _MAGIC, bytes.fromhex(self.pack), self._profile_tag, len(self))
        index = header[32:] + b"".join(sorted(self._entries.values()))
        return b"".join((hashlib.sha256(index).digest(), index, *self._chunks))


class RecentIndexes:
    """Keeps the indexes that were used last in memory."""

    def __init__(self) -> None:
        self._indexes: OrderedDict[str, PackIndex] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, pack: str, load: Callable[[str], PackIndex]) -> PackIndex:
        with self._lock:
            if index := self._indexes.get(pack):
                self._indexes.move_to_end(pack)
                return index
        return self.put(load(pack))

    def put(self, index: PackIndex) -> PackIndex:
        with self._lock:
            if replaced := self._indexes.pop(index.pack, None):
                self._size -= _get_memory(replaced)
            self._indexes[index.pack] = index
            self._size += _get_memory(index)
            while self._size > _CACHED_INDEX_BYTES:
                self._size -= _get_memory(self._indexes.popitem(last=False)[1])
        return index


def get_profile_tag(profile: str | None) -> bytes:
    return NO_PROFILE if profile is None else hashlib.sha256(profile.encode()).digest()[:16]


def get_pack_key(store: SnapshotStore, pack: str, generation: int = 0) -> str:
    return store.key("repacked", pack, f"{generation:012d}") if generation else store.key("packs", pack)


def read_index(store: SnapshotStore, pack: str, known: PackIndex | None = None) -> PackIndex:
    """Return the index of a pack's latest generation. If that is still `known`, only its header is read."""
    original, missing = get_pack_key(store, pack), set()
    if not PACK_ID.fullmatch(pack):
        raise MissingObjectError(original)
    key = original
    while key not in missing:
        try:
            if known and known.key == key and store.bucket.read(key, 0, 32) == known.data[:32]:
                return known
            return read_index_at(store, key)
        except MissingObjectError:
            # A generation is deleted only after the next one has been written.
            missing.add(key)
            key = max((info.key for info in store.bucket.list(store.key("repacked", pack))), default=original)
    raise MissingObjectError(key)


def read_index_at(store: SnapshotStore, key: str) -> PackIndex:
    data = store.bucket.read(key, 0, _FIRST_READ_BYTES)
    size = _get_index_size(key, data)
    if size > len(data) == _FIRST_READ_BYTES:
        data += store.bucket.read(key, len(data), size - len(data))
    return PackIndex(key, data)


def decode_chunk(
    decompressor: zstandard.ZstdDecompressor, key: str, entry: IndexEntry, stored: bytes
) -> bytes:
    """Return a chunk's bytes, given what the object `key` holds for it. Raise `DamagedObjectError`."""
    data = stored
    if entry.length != entry.size:
        try:
            # The decompressor allocates what the frame announces, and produces no more than that.
            if not zstandard.frame_content_size(stored) == entry.size <= MAX_CHUNK_BYTES:
                raise DamagedObjectError(key)
            data = decompressor.decompress(stored)
        except zstandard.ZstdError:
            raise DamagedObjectError(key) from None
    if hashlib.sha256(data).digest() != entry.digest:
        raise DamagedObjectError(key)
    return data


def _get_index_size(key: str, data: bytes) -> int:
    if len(data) >= _HEADER.size:
        _, magic, _, _, count = _HEADER.unpack_from(data)
        if magic == _MAGIC and count <= MAX_CHUNKS:
            return int(_HEADER.size + count * _ENTRY.size)
    raise DamagedObjectError(key)


def _get_memory(index: PackIndex) -> int:
    return len(index.data) + _INDEX_OVERHEAD_BYTES
