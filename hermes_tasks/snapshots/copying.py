"""Copies a session from one store to another. This runs in a child process of the worker.

Chunks are copied instead of whole packs. Each record is then an ordinary write to the target, which is safe
beside a collection there, and can be repeated after a crash.
"""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hermes_tasks.protocol.trees import FILE
from hermes_tasks.snapshots.errors import DamagedObjectError
from hermes_tasks.snapshots.manifest import ManifestWriter, iter_entries, iter_file_refs
from hermes_tasks.snapshots.packs import PackReader, PackWriter
from hermes_tasks.snapshots.records import ChunkRef, Contents, Tree
from hermes_tasks.snapshots.store import SnapshotStore
from hermes_tasks.snapshots.transactions import transaction


class SessionCopy(NamedTuple):
    """What to copy. Each store is given as its location and its namespace."""

    source: tuple[str, str]
    target: tuple[str, str]
    root: str
    profile: str | None
    deleted_at: float | None
    cache_folder: Path


def copy_session(copy: SessionCopy, _stream: socket.socket) -> list[str]:
    """Copy the head and the snapshots that the target lacks. Return an error for each that is damaged."""
    source, target, root = SnapshotStore(*copy.source), SnapshotStore(*copy.target), copy.root
    source.recall_deletion_time = lambda _: copy.deleted_at
    copier, damaged = _ContentsCopier(source, target, copy), []
    try:
        head = source.read_head(root)
        copier.profile = copy.profile or (head.profile if head else None)
        if head and head.generation > max(target.list_generations(root), default=0):
            with transaction(target) as writes:
                writes.write_head(root, head.model_copy(update={"contents": copier.copy(head.contents)}))
    except DamagedObjectError as error:
        damaged.append(error)
    listing = source.read_snapshots(root)
    copied = {info.key.rpartition("/")[2] for info in target.bucket.list(target.key("sessions", root))}
    for record in (it for it in listing.records if it.id not in copied):
        try:
            with transaction(target) as writes:
                writes.write_snapshot(
                    root, record.model_copy(update={"contents": copier.copy(record.contents)})
                )
        except DamagedObjectError as error:
            damaged.append(error)
    return [str(error) for error in (*damaged, *listing.damaged)]


class _ContentsCopier:
    """Copies one session's trees, and reads each chunk only once."""

    def __init__(self, source: SnapshotStore, target: SnapshotStore, copy: SessionCopy) -> None:
        self.profile = copy.profile
        self._reader = PackReader(source)
        self._target = target
        self._cache_folder = copy.cache_folder
        self._packs: dict[str, str] = {}
        """A chunk's hash -> the target's pack that was given it."""

    def copy(self, contents: Contents) -> Contents:
        writer = PackWriter(self._target, self.profile, self._cache_folder)
        trees = {"workspace": contents.workspace, "home": contents.home}
        copied = {
            part: self._copy_tree(tree, writer) for part, tree in trees.items() if tree and tree.entries
        }
        writer.flush()
        return contents.model_copy(update=copied)

    def _copy_tree(self, tree: Tree, writer: PackWriter) -> Tree:
        for data in self._reader.read_many(self._iter_missing(tree, writer)):
            ref = writer.add(data)
            self._packs[ref.hash] = ref.pack
        manifest = ManifestWriter(writer.add)
        for entry in iter_entries(self._reader, tree):
            refs = iter_file_refs(entry.data, entry.packs) if entry.kind == FILE else ()
            manifest.add(entry._replace(packs=bytes.fromhex("".join(self._packs[it.hash] for it in refs))))
        return manifest.finish(tree.path, tree.skipped)

    def _iter_missing(self, tree: Tree, writer: PackWriter) -> Iterator[ChunkRef]:
        for entry in (it for it in iter_entries(self._reader, tree) if it.kind == FILE):
            for ref in iter_file_refs(entry.data, entry.packs):
                pack = self._packs.get(ref.hash)
                if not (pack and writer.reuse(ChunkRef(pack=pack, hash=ref.hash))):
                    yield ref
