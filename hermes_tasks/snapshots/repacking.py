"""Removes chunks from a pack, and checks a whole pack."""

from collections.abc import Iterable

import zstandard

from hermes_tasks.snapshots.errors import DamagedObjectError, MissingObjectError, StoreUnavailableError
from hermes_tasks.snapshots.markers import WHOLE_PACK
from hermes_tasks.snapshots.pack_format import (
    IndexEntry,
    PackBuilder,
    PackIndex,
    decode_chunk,
    get_pack_key,
    read_index,
    read_index_at,
)
from hermes_tasks.snapshots.store import SnapshotStore
from hermes_tasks.snapshots.survey import StoredPack


def remove_chunks(store: SnapshotStore, pack: StoredPack, ordinals: int, needed: int) -> bool:
    """Remove some of a pack's chunks, and its earlier generations. Return whether anything has changed.

    This is safe to repeat, and to do in two processes at once.
    """
    replaced = pack.objects
    if ordinals != WHOLE_PACK:
        try:
            index = latest = read_index_at(store, pack.latest.key)
            if len(pack.objects) > 1:
                # A backup can bring an earlier generation back. Writers use the original, if it exists.
                earliest = read_index_at(store, pack.objects[0].key)
                in_use = ~ordinals if earliest.key == get_pack_key(store, pack.id) else needed
                if in_use & earliest.ordinals & ~latest.ordinals:
                    index = earliest
            kept = [entry for entry in index if not ordinals >> entry.ordinal & 1]
            if index is latest and len(kept) == len(index):
                replaced = pack.objects[:-1]
            elif kept:
                store.bucket.create(
                    get_pack_key(store, pack.id, pack.generation + 1), _copy_chunks(store, index, kept)
                )
        except MissingObjectError:  # another collector was first, and may not have finished
            return True
    for info in replaced:
        store.bucket.delete(info.key)
    return bool(replaced)


def find_damaged_chunks(store: SnapshotStore, pack: str) -> tuple[str, int]:
    """Return a pack's key and the ordinals of its damaged chunks. Raise an error for a damaged index."""
    index = read_index(store, pack)
    data = store.bucket.read(index.key, 0, index.pack_size)
    return index.key, _find_damaged(index, index, data)


def _copy_chunks(store: SnapshotStore, index: PackIndex, entries: list[IndexEntry]) -> bytes:
    data = store.bucket.read(index.key, 0, index.pack_size)
    # A chunk that is damaged in the store is copied as it is, but a faulty read must not replace a good one.
    if _find_damaged(index, entries, data) and store.bucket.read(index.key, 0, index.pack_size) != data:
        raise StoreUnavailableError("Two reads of one object gave different bytes")
    builder = PackBuilder(index.pack, index.profile_tag)
    for entry in sorted(entries, key=lambda entry: entry.ordinal):
        builder.add(entry.digest, entry.ordinal, _get_stored(index, entry, data), entry.size)
    return builder.encode()


def _find_damaged(index: PackIndex, entries: Iterable[IndexEntry], data: bytes) -> int:
    decompressor, ordinals = zstandard.ZstdDecompressor(), 0
    for entry in entries:
        try:
            decode_chunk(decompressor, index.key, entry, _get_stored(index, entry, data))
        except DamagedObjectError:
            ordinals |= 1 << entry.ordinal
    return ordinals


def _get_stored(index: PackIndex, entry: IndexEntry, data: bytes) -> bytes:
    start = len(index.data) + entry.offset
    return data[start : start + entry.length]
