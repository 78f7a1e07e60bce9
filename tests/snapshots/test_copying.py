"""Copying a session from a default store to a shared one, through crashes and damage."""

import itertools
import os
from contextlib import suppress

import pytest

from hermes_tasks.protocol.trees import FILE
from hermes_tasks.snapshots.copying import SessionCopy, copy_session
from hermes_tasks.snapshots.errors import StoreUnavailableError
from hermes_tasks.snapshots.folder import FolderBucket
from hermes_tasks.snapshots.manifest import CHUNK, Entry, ManifestWriter, iter_entries, iter_file_refs
from hermes_tasks.snapshots.packs import PackReader, PackWriter
from hermes_tasks.snapshots.records import Contents, Head, SnapshotRecord
from hermes_tasks.snapshots.store import SnapshotStore

COMMON, OLD, NEW = (os.urandom(100_000) for _ in range(3))
HEAD = {"place": None, "profile": None, "name": None, "retention_seconds": 60}


def new_store(folder, namespace):
    store = SnapshotStore(str(folder), namespace)
    store.initialize()
    return store


def write_files(store, cache, *files):
    writer = PackWriter(store, "default", cache)
    manifest = ManifestWriter(writer.add)
    for number, data in enumerate(files):
        ref = writer.add(data)
        chunk, pack = CHUNK.pack(0, bytes.fromhex(ref.hash)), bytes.fromhex(ref.pack)
        manifest.add(Entry(b"%d" % number, FILE, 0o644, 0, 0, 0, len(data), 25, chunk, b"", pack))
    tree = manifest.finish("/workspace", [])
    writer.flush()
    return Contents(workspace=tree)


def read_files(store):
    """Return the files of the head, and of each snapshot."""
    reader, head = PackReader(store), store.read_head("root")
    return {
        record.name: [
            reader.read(ref)
            for entry in iter_entries(reader, record.contents.workspace)
            for ref in iter_file_refs(entry.data, entry.packs)
        ]
        for record in [*store.read_snapshots("root").records, *filter(None, [head])]
    }


@pytest.fixture
def source(tmp_path):
    store = new_store(tmp_path / "source", "hermes-embedded-1")
    old, new = (write_files(store, tmp_path, COMMON, it) for it in (OLD, NEW))
    store.write_snapshot("root", SnapshotRecord(id="a", name="old", time=1, contents=old))
    store.write_snapshot("root", SnapshotRecord(id="b", name="new", time=2, contents=new))
    store.write_head("root", Head(generation=5, time=3, contents=new, **HEAD))
    return store


def copy(source, target, cache, deleted_at=None):
    stores = [(it.location, it.namespace) for it in (source, target)]
    return copy_session(SessionCopy(*stores, "root", None, deleted_at, cache), None)


def test_a_copy_that_stops_at_any_write_leaves_whole_records_and_can_be_repeated(
    source, tmp_path, monkeypatch
):
    expected, create = read_files(source), FolderBucket.create
    for limit in itertools.count():
        target, writes = new_store(tmp_path / str(limit), "hermes"), itertools.count()

        def create_until_limit(*arguments, writes=writes, limit=limit):
            if next(writes) >= limit:
                raise StoreUnavailableError
            return create(*arguments)

        with monkeypatch.context() as patch, suppress(StoreUnavailableError):
            patch.setattr(FolderBucket, "create", create_until_limit)
            assert copy(source, target, tmp_path) == []
            break
        assert read_files(target).items() <= expected.items()
        assert (copy(source, target, tmp_path), read_files(target)) == ([], expected)
    assert (limit > 5, read_files(target)) == (True, expected)
    assert sum(it.size for it in target.bucket.list("hermes/packs")) < 310_000


def test_a_copy_passes_over_what_is_damaged_deleted_or_superseded(source, tmp_path):
    target = new_store(tmp_path / "target", "hermes")
    target.write_head("root", Head(generation=6, time=4, contents=write_files(target, tmp_path, OLD), **HEAD))
    source.bucket.create(source.key("sessions/root/snapshots/c"), b"damaged")
    (problem,) = copy(source, target, tmp_path, deleted_at=1)
    assert "snapshots/c" in problem
    assert read_files(target) == {"new": [COMMON, NEW], None: [OLD]}

    source.bucket.delete(source.key("packs", source.read_head("root").contents.workspace.manifest.pack))
    target = new_store(tmp_path / "second", "hermes")
    assert (len(copy(source, target, tmp_path)), read_files(target)) == (3, {"old": [COMMON, OLD]})
