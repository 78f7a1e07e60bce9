"""Reads sessions' files straight from the store, with no worker."""

from chaos.writers import HOME_PATHS, WORKSPACE_PATHS, digest
from hermes_tasks.protocol.trees import FILE
from hermes_tasks.snapshots.manifest import iter_entries, iter_file_refs
from hermes_tasks.snapshots.markers import read_markers
from hermes_tasks.snapshots.packs import PackReader
from hermes_tasks.snapshots.store import SnapshotStore


class StoredFiles:
    """Every method reads all the chunks that a record needs, and raises if one is missing or damaged."""

    def __init__(self, folder):
        self._store = SnapshotStore(str(folder), "hermes")

    def list_roots(self):
        return list(self._store.list_sessions())

    def count_collections(self):
        return read_markers(self._store).step // 4

    def read_head(self, root):
        head = self._store.read_head(root)
        return self._read(head.contents) if head else {}

    def read_snapshots(self, root, *, only_named=False):
        """Return the files of each snapshot, by its id."""
        records, damaged = self._store.read_snapshots(root)
        assert not damaged
        return {it.id: self._read(it.contents) for it in records if it.name or not only_named}

    def _read(self, contents):
        files, reader = {}, PackReader(self._store)
        for prefix, tree in {"": contents.workspace, "~/": contents.home}.items():
            for entry in list(iter_entries(reader, tree)) if tree else []:
                if entry.kind == FILE:
                    data = b"".join(reader.read_many(iter_file_refs(entry.data, entry.packs)))
                    files[prefix + entry.path.decode().replace("\0", "/")] = digest(data)
        return {path: files[path] for path in WORKSPACE_PATHS + HOME_PATHS if path in files}
