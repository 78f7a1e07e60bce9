"""The objects through which a collection and the writers of a store learn of each other.

A collection has four steps, and takes each one by creating `collection/steps/<number>`. The numbers only
grow, and the highest one is the current step. docs/architecture.md explains why the steps are safe.
"""

import hashlib
import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

from hermes_tasks.snapshots.errors import DamagedObjectError, SnapshotStoreError
from hermes_tasks.snapshots.pack_format import PACK_ID
from hermes_tasks.snapshots.store import SnapshotStore

MARKING, CONDEMNED, SEALED, DELETING = 1, 2, 3, 0
"""The kinds of step, which are their numbers modulo 4. A new store is at step 0, with nothing to delete."""
WHOLE_PACK = -1
_PACK_HEADER = struct.Struct(">16sH")

ChunkSets = dict[str, int]
"""Pack id -> some of its chunks, as an integer with a bit for each ordinal. `WHOLE_PACK` has every bit."""


class Markers(NamedTuple):
    """What one listing shows of a store's collection."""

    step: int
    step_time: float
    """When the step was taken, on the bucket's clock."""
    damaged_packs: frozenset[str]

    @property
    def kind(self) -> int:
        return self.step % 4

    @property
    def condemning_step(self) -> int:
        """The latest step whose object lists chunks, which no writer may reuse. It is 0 if there is none."""
        return self.step - self.step % 2


def read_markers(store: SnapshotStore) -> Markers:
    step, step_time, damaged = 0, 0.0, set()
    for info in store.bucket.list(store.key("collection")):
        *_, folder, name = info.key.split("/")
        if folder == "damaged":
            damaged.add(name)
        elif folder == "steps" and name.isascii() and name.isdigit() and int(name) > step:
            step, step_time = int(name), info.modified
    return Markers(step, step_time, frozenset(damaged))


def get_step_key(store: SnapshotStore, step: int) -> str:
    return store.key("collection", "steps", f"{step:012d}")


def get_damage_key(store: SnapshotStore, pack: str) -> str:
    return store.key("collection", "damaged", pack)


def report_damage(store: SnapshotStore, pack: str) -> None:
    """Tell every writer not to reuse a pack that is damaged or lost, if the store takes the marker."""
    if PACK_ID.fullmatch(pack):
        with suppress(SnapshotStoreError):
            store.bucket.create(get_damage_key(store, pack), b"")


def encode_chunk_sets(chunks: ChunkSets) -> bytes:
    body = bytearray()
    for pack, ordinals in chunks.items():
        bits = ordinals.to_bytes(ordinals.bit_length() // 8 + 1, "little", signed=True)
        body += _PACK_HEADER.pack(bytes.fromhex(pack), len(bits)) + bits
    compressed = zlib.compress(body, 1)
    return hashlib.sha256(compressed).digest() + compressed


def read_chunk_sets(store: SnapshotStore, step: int) -> ChunkSets:
    """Return the chunks that a step's object lists, or raise `DamagedObjectError`."""
    if not step:
        return {}
    key = get_step_key(store, step)
    data = store.bucket.read(key)
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        raise DamagedObjectError(key)
    return decode_chunk_sets(data)


def decode_chunk_sets(data: bytes) -> ChunkSets:
    body, start, chunks = zlib.decompress(data[32:]), 0, {}
    while start < len(body):
        pack, length = _PACK_HEADER.unpack_from(body, start)
        start += _PACK_HEADER.size + length
        chunks[pack.hex()] = int.from_bytes(body[start - length : start], "little", signed=True)
    return chunks
