"""Beat prunes and collects a real fleet's store."""

import shutil
from contextlib import suppress

from hermes_tasks.snapshots.manifest import iter_chunk_refs
from hermes_tasks.snapshots.packs import PackReader
from hermes_tasks.snapshots.store import SnapshotStore
from support.memory_store import make_chunk
from support.saves import read_workspace, wait_until_saved
from support.sessions import Tools, profile
from support.usage import info_of
from support.waiting import eventually


def test_beat_prunes_collects_and_registers_sessions_again(fleet, timings, tmp_path):
    timings(
        save_delay=0.1, guest_ping_interval=0.1, sweep_interval=0.2, pruning_interval=1, collection_grace=1
    )
    store = fleet.folder / "store"
    profiles = profile(snapshot_retention_seconds=1) | {
        "brief": profile(workspace_retention_seconds=1)["default"]
    }
    worker = fleet.worker(store=store, profiles=profiles)
    client = fleet.client()
    kept, deleted = Tools(client.session("kept", labels={"user": "u"})), Tools(client.session("deleted"))
    brief = Tools(client.session("brief", profile="brief"))
    shared, secret, named, unnamed, expired = (make_chunk(it, 5000) for it in range(5))

    def save(tools, **files):
        for name, data in files.items():
            tools.session.write_bytes(name, data)
        wait_until_saved(fleet, tools.session)

    def find_stored():
        with suppress(FileNotFoundError):
            packs = b"".join(it.read_bytes() for it in store.glob("hermes/*pack*/**/*") if it.is_file())
            return [it for it in (shared, secret, named, unnamed, expired) if it in packs]

    deleted.session.write_bytes("secret", secret)
    save(deleted, shared=shared)
    save(brief, a=expired)
    save(kept, shared=shared, a=named)
    kept.session.snapshot("named")
    save(kept, a=unnamed)
    kept.session.snapshot()
    save(kept, a=b"1")
    save(kept, a=b"2")
    deleted.session.delete()
    kept.session.close()
    brief.session.close()
    headless = client.session("headless", labels={"user": "u"}, cwd=str(tmp_path))
    headless.snapshot("named")
    headless.close()
    eventually(lambda: not fleet.environments(), "the environments to end")
    shutil.rmtree(store / "hermes/sessions" / headless._core.record.key / "heads", ignore_errors=True)
    assert len(find_stored()) == 5

    fleet.beat()
    eventually(lambda: find_stored() == [shared, named], "the collection")
    root = kept.session._core.record.key
    snapshot_store = SnapshotStore(str(store), "hermes")
    reader, (snapshot,) = PackReader(snapshot_store), snapshot_store.list_snapshots(root)
    assert set(snapshot_store.list_sessions()) == {root, headless._core.record.key}
    assert len(snapshot_store.list_generations(root)) == 2
    assert not read_workspace(fleet, brief.session).get("head")
    assert 10_000 < info_of(client, kept.session).usage.stored_bytes < 11_000
    assert {shared, named} <= set(reader.read_many(iter_chunk_refs(reader, snapshot.contents.workspace)))

    # Damage is shown, and a wipe ends no session, not even one that has only snapshots.
    damaged = store / "hermes/sessions" / root / "snapshots/damaged"
    damaged.write_text("damaged")
    fleet.redis.admin.flushall()
    eventually(
        lambda: {it.id for it in client.sessions(labels={"user": "u"})} == {"kept", "headless"}, "the listing"
    )
    problem = f"The object {damaged.relative_to(store)} in the store is damaged."
    eventually(lambda: problem in worker.log, "the report")
    assert problem in fleet.command("status").stdout
