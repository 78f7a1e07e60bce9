"""`--store` on real workers: its keys and folder stay private, deletion, outages, and taking one on."""

import os
import re
import shutil

import pytest
import requests

from hermes_tasks import Client
from hermes_tasks.monitoring.doctor.stores import check_workers
from hermes_tasks.snapshots.store import SnapshotStore
from hermes_tasks.store import fleet_status
from support.machine import need
from support.placement import visit
from support.saves import read_workspace, wait_until_saved
from support.seaweed import needs_s3
from support.sessions import Tools, profile
from support.waiting import TIMEOUT, eventually

LARGE = "head -c 3000000 /dev/urandom > large; ln large link; md5sum large > sum"
"""It makes a tree that a worker's child process has to handle."""


@pytest.fixture(autouse=True)
def _quick_saves(timings):
    timings(save_delay=0.1, guest_ping_interval=0.1, save_retry_interval=0.2, store_probe_interval=0.2)


def records(location):
    store = SnapshotStore(str(location), "hermes")
    return [it.key for it in store.bucket.list(store.key("sessions"))]


def store_row(client, worker):
    rows = fleet_status.status(client._context.store)["stores"]
    return next((it for it in rows if it["worker"] == worker), {})


@needs_s3
def test_a_session_moves_through_s3_and_never_sees_its_keys(s3_location, fleet):
    keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    options = {"store": s3_location, "profiles": profile(env_passthrough=[*keys, "AWS_ENDPOINT_URL"])}
    first, client = fleet.worker("one", state="one", **options), fleet.client()
    tools = Tools(client.session("s"))
    assert tools.sh(f"{LARGE}; env | grep -o '^AWS_[AES][A-Z_]*'") == "AWS_ENDPOINT_URL"
    assert "No command is given AWS_SECRET_ACCESS_KEY" in first.log
    shown = tools.sh(
        f"tr '\\0' ' ' < /proc/{first.process.pid}/environ | grep -o 'AWS_[AS][^ ]*' | cut -d= -f2"
    )
    tools.session.close()
    first.stop()
    shutil.rmtree(fleet.folder / "one")

    second = fleet.worker("two", state="two", **options)
    assert visit(client, "s", "md5sum -c sum").value["output"] == "large: OK"
    assert shown.count("[redacted-secret") == 2
    assert not any(key in text for key in keys.values() for text in (shown, first.log, second.log))
    client.session("s").delete()
    assert records(s3_location) == []


def test_a_store_is_hidden_and_deletions_hold_through_an_outage_and_a_wipe(fleet, timings):
    timings(copy_survey_interval=0.2)
    need("bwrap")
    store, away = fleet.folder / "project/store", fleet.folder / "away"
    store.parent.mkdir()
    worker = fleet.worker("w", store=store, profiles=profile(confine=None), env={"HERMES_TASKS_MONITOR": "0"})
    client = fleet.client()
    nosy = Tools(client.session("nosy", cwd=store.parent))
    assert nosy.sh("ls -A store; touch store/new 2>/dev/null; mv store other 2>/dev/null; ls") == "store"
    assert nosy.read_file(path="store/format").status == "denied"
    nosy.session.close()

    sessions = {name: client.session(name) for name in ("during", "after")}
    for session in sessions.values():
        Tools(session).sh("echo private > a")
        wait_until_saved(fleet, session)
    roots = {name: session._core.record.key for name, session in sessions.items()}
    sessions["after"].close()

    store.rename(away)
    eventually(lambda: store_row(client, "w")["state"] == "down")
    assert Tools(sessions["during"]).sh("echo more >> a; cat a") == "private\nmore"
    eventually(lambda: store_row(client, "w")["unsaved"] == 1)
    assert "The store of w is down. It is empty, as when a mount is missing" in fleet.command("status").stdout
    assert [it.status for it in check_workers(client._context.store)] == ["fault"]
    with requests.Session() as http:
        http.trust_env = False
        metrics = http.get(
            re.search(r"are at (http://[\d.]+:\d+)", worker.log)[1] + "/metrics", timeout=TIMEOUT
        ).text
    assert 'store_state{state="down"} 1' in metrics
    assert re.search(r"_saves_total [1-9].*_unsaved_workspaces 1", metrics, re.DOTALL)
    visit(client, "ended", "echo only copy > a")
    eventually(lambda: store_row(client, "w")["unsaved"] == 2, "the idle copy to count")
    sessions["during"].delete()
    assert not store.exists()
    away.rename(store)
    eventually(lambda: not any(roots["during"] in key for key in records(store)), "the deletion")
    eventually(lambda: store_row(client, "w")["unsaved"] == 0, "the idle copy to be saved")
    assert visit(client, "during", "ls").value["output"] == ""

    shutil.rmtree(fleet.folder / "state/workspaces/hermes" / roots["after"])
    shutil.rmtree(fleet.folder / "state/homes/hermes" / roots["after"])
    late = {it: it.read_bytes() for it in store.glob(f"hermes/sessions/{roots['after']}/heads/*")}
    fleet.redis.admin.flushall()
    eventually(lambda: store_row(client, "w"), "the worker to join again")
    assert fleet.command("delete", "after").stdout == "Deleted 'after'.\n"
    assert not any(map(os.path.exists, late))

    for path, data in late.items():  # as a worker does that was frozen
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    fleet.redis.admin.flushall()
    eventually(lambda: store_row(client, "w"), "the worker to join again")
    assert visit(client, "after", "ls").value["output"] == ""


def test_the_default_store_moves_into_a_shared_one(fleet):
    store, own = fleet.folder / "store", fleet.folder / "state/store/hermes"
    options = {"profiles": profile(confine=True)}
    need("bwrap")
    old, client = fleet.worker("old", **options), fleet.client()
    for name in ("a", "b"):
        visit(client, name, f"cd; {LARGE}; export NAME={name}")
    client.session("a").call("write_file", {"path": "/workspace/old", "content": "kept"})
    client.session("a").snapshot("named")
    client.session("b").snapshot("deleted")
    client.session("a").fork("fork")  # only the store has its files
    for name in ("a", "b"):
        client.session(name).close()
    client.session("b").delete()
    moved = len(records(own.parent))
    assert not any(client.session("b")._core.record.key in key for key in records(own.parent))

    # The old worker shares the state folder, and goes on using the default store.
    fleet.worker("new", store=store, **options)
    eventually(lambda: len(records(store)) == 3 and store_row(client, "new")["unmoved"] == 0, "the move")
    assert len(records(own.parent)) == moved
    (warning,) = check_workers(client._context.store)
    assert "with different stores: new, old" in warning.message

    old.stop()
    eventually(lambda: not own.exists(), "the default store to go")
    session = client.session("a")
    assert read_workspace(fleet, session)["store"] == store_row(client, "new")["store_id"]
    assert Tools(session).sh("rm /workspace/old; cd; md5sum -c sum; echo $NAME") == "large: OK\na"
    session.restore("named")
    assert (session.read_bytes("/workspace/old"), client.session("b").snapshots()) == (b"kept", [])
    session.delete()
    assert client.session("fork").read_bytes("/workspace/old") == b"kept"


@pytest.mark.usefixtures("no_process_is_left")
def test_an_embedded_stack_finds_the_sessions_of_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HERMES_TASKS_STORE", str(tmp_path / "store"))
    with Client.embedded() as client:
        Tools(client.session("s")).write_file(path="a", content="kept")
    with Client.embedded() as client:
        assert [it.id for it in client.sessions()] == ["s"]
        assert Tools(client.session("s", create=False)).sh("cat a") == "kept"
    assert sorted(os.listdir(tmp_path / "store")) == [".tmp", "format", "hermes-embedded"]
