"""Reads stored files back before a restore or an eviction comes to depend on them."""

import socket
from collections import deque
from collections.abc import Iterator

from hermes_tasks.protocol.trees import FILE
from hermes_tasks.snapshots.manifest import iter_chunk_refs, iter_entries, iter_file_refs
from hermes_tasks.snapshots.packs import PackReader
from hermes_tasks.snapshots.records import ChunkRef, Tree
from hermes_tasks.snapshots.store import SnapshotStore


def verify_trees(location: str, namespace: str, trees: list[Tree], _stream: socket.socket) -> None:
    """Read every chunk, or raise `DamagedObjectError`. No later save reuses a pack that is found damaged."""
    reader = PackReader(SnapshotStore(location, namespace))
    for tree in trees:
        deque(reader.read_many(iter_chunk_refs(reader, tree)), maxlen=0)


def verify_difference(location: str, namespace: str, tree: Tree, other: Tree, _stream: socket.socket) -> None:
    """Read the files that turning `other` into `tree` would write. Raise `DamagedObjectError` on damage."""
    snapshot_store = SnapshotStore(location, namespace)
    refs = _iter_differing_refs(PackReader(snapshot_store), tree, other)
    deque(PackReader(snapshot_store).read_many(refs), maxlen=0)


def _iter_differing_refs(reader: PackReader, tree: Tree, other: Tree) -> Iterator[ChunkRef]:
    others = iter_entries(reader, other)
    counterpart = next(others, None)
    for entry in iter_entries(reader, tree):
        while counterpart is not None and counterpart.path < entry.path:
            counterpart = next(others, None)
        if entry.kind == FILE and (counterpart is None or counterpart[:-1] != entry[:-1]):
            yield from iter_file_refs(entry.data, entry.packs)
