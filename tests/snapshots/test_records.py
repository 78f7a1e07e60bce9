"""The store's records: their checksums, its format, and deleted sessions."""

import json

import pytest

from hermes_tasks.snapshots.errors import DamagedObjectError, NewerStoreError, StoreFullError
from hermes_tasks.snapshots.records import Contents, Head, SnapshotRecord
from hermes_tasks.snapshots.store import SnapshotStore
from support.seaweed import needs_s3

SHELLS = Contents(shells={"variables": {"NOT_UTF8": "caf\udce9"}})


@pytest.fixture(params=["folder", pytest.param("s3", marks=needs_s3)])
def store(request, tmp_path):
    location = request.getfixturevalue("s3_location") if request.param == "s3" else str(tmp_path / "store")
    store = SnapshotStore(location, "hermes")
    assert store.read_id() is None
    assert store.initialize() == store.initialize() == store.read_id()
    return store


def head(generation, time):
    fields = {"place": None, "profile": "default", "name": "s", "retention_seconds": 60}
    return Head(generation=generation, time=time, contents=SHELLS, **fields)


def snapshot(store, time, name=None):
    record = SnapshotRecord(id=store.new_snapshot_id(time), name=name, time=time, contents=SHELLS)
    assert store.write_snapshot("root", record)
    return record


def keys(store, folder=""):
    return sorted(it.key for it in store.bucket.list(store.key(folder)))


def replace(store, key, data):
    store.bucket.delete(key)
    store.bucket.create(key, data)


def test_the_highest_generation_is_the_head_and_none_is_replaced(store):
    assert store.read_head("root") is None
    assert [store.write_head("root", it) for it in (head(10, 1), head(9, 2), head(10, 1))] == [True] * 3
    assert not store.write_head("root", head(10, 3))
    assert (store.read_head("root"), list(store.list_sessions())) == (head(10, 1), ["root"])
    assert SnapshotStore(store.location, "format").write_head("root", head(11, 1))  # a namespace of that name
    assert store.read_head("root").generation == 10


def test_a_snapshots_name_and_a_given_id_stay_text(store):
    later, earlier = snapshot(store, 20, "../../format"), snapshot(store, 10, "a\0\n/b")
    assert store.read_snapshots("root").records == [earlier, later]
    assert [it.contents.shells for it in store.list_snapshots("root")] == [None, None]
    assert keys(store) == [f"hermes/sessions/root/snapshots/{it.id}" for it in (earlier, later)]
    assert store.read_snapshot("root", later.id) == later
    for text in ("", "..", f"../../root/snapshots/{later.id}", f"{later.id}\n", "x" * 5000, "unknown"):
        assert store.read_snapshot("root", text) is None


def test_a_damaged_record_is_named_and_hides_no_other(store):
    store.write_head("root", head(1, 1))
    store.write_head("root", head(2, 2))
    damaged, intact = snapshot(store, 1), snapshot(store, 2)
    old_key, head_key, snapshot_key, _ = keys(store)
    data = store.bucket.read(head_key)
    for bad in (b"", data[:-1], data.replace(b'"time":2', b'"time":3'), store.bucket.read(old_key)):
        replace(store, head_key, bad)
        replace(store, snapshot_key, bad)
        with pytest.raises(DamagedObjectError, match=head_key):
            store.read_head("root")
        with pytest.raises(DamagedObjectError, match=snapshot_key):
            store.read_snapshot("root", damaged.id)
        records, errors = store.read_snapshots("root")
        assert (records, [it.key for it in errors]) == ([intact], [snapshot_key])
    store.delete_session("root", 5)
    assert (store.read_head("root"), keys(store, "sessions")) == (None, [])


def test_a_head_that_is_pruned_while_it_is_read_gives_way_to_the_next(store, monkeypatch):
    store.write_head("root", head(1, 1))
    (old_key,) = keys(store)

    def move_head(_root):
        store.write_head("root", head(2, 2))
        store.bucket.delete(old_key)

    monkeypatch.setattr(store, "recall_deletion_time", move_head)
    assert store.read_head("root") == head(2, 2)


def test_a_newer_or_damaged_format_is_refused_and_kept(store):
    newer = json.dumps({"version": 2, "identity": "a"}).encode()
    data = store.bucket.read("format")
    for bad, error in (
        (newer, NewerStoreError),
        (data[:-2], DamagedObjectError),
        (b"[]", DamagedObjectError),
    ):
        replace(store, "format", bad)
        with pytest.raises(error, match="format"):
            store.initialize()
        assert store.bucket.read("format") == bad


def test_a_deletion_holds_against_late_writes_and_spares_the_next_session(store):
    store.write_head("root", head(1, 10))
    store.write_head("other", head(1, 10))
    snapshot(store, 10)
    kept = snapshot(store, 21)  # of a new session, which came before the store was told
    store.delete_session("root", 15)
    store.delete_session("root", 20)
    store.delete_session("root", 12)
    left = [f"hermes/sessions/other/heads/{1:020d}", f"hermes/sessions/root/snapshots/{kept.id}"]
    assert keys(store) == ["hermes/deleted/root/20000", *left]

    store.write_head("root", head(2, 20))
    store.write_head("root", head(3, 19))
    late = snapshot(store, 19)
    assert (store.read_head("root"), store.read_snapshot("root", late.id)) == (None, None)
    assert store.read_snapshots("root").records == [kept]
    assert store.write_head("root", head(2, 22))
    assert store.read_head("root") == head(2, 22)

    store.recall_deletion_time = lambda root: 30
    assert (store.read_head("root"), store.list_snapshots("root")) == (None, [])


def test_a_session_can_be_deleted_from_a_full_store(store, monkeypatch):
    store.write_head("root", head(1, 10))

    def refuse(_key, _data):
        raise StoreFullError

    monkeypatch.setattr(store.bucket, "create", refuse)
    with pytest.raises(StoreFullError):
        store.delete_session("root", 20)
    assert keys(store) == []
