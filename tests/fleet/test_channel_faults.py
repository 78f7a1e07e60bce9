"""Byte channels between a client and a guest, while the worker or Redis fails in the middle."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Barrier

import pytest

from hermes_tasks.store import audit, mailbox
from support.proxy import Proxy
from support.waiting import TIMEOUT, eventually

DATA = random.Random(2).randbytes(12_000_000)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("source").write_bytes(DATA)
    return tmp_path


def move_both_ways(session, fault):
    """Upload and download at once, and call `fault` when both are under way. Return what it returns."""
    barrier, outcome = Barrier(2, lambda: outcome.append(fault()), TIMEOUT), []

    def move(direction):
        waits = iter([barrier.wait])
        getattr(session, direction)("source", direction, progress=lambda *_: next(waits, int)())
        assert Path(direction).read_bytes() == DATA
        Path(direction).unlink()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(move, ["upload", "download"]))
    (result,) = outcome
    return result


def test_transfers_go_on_through_another_worker_after_a_kill(short_leases, fleet, folder):
    workers = {name: fleet.start_worker(name) for name in ("one", "two")}
    for worker in workers.values():
        worker.ready()
    client = fleet.client()
    session = client.session("moving", cwd=folder)
    owner = session.call("terminal", {"command": "true"}).worker
    move_both_ways(session, workers.pop(owner).process.kill)

    entries = list(audit.AuditReader(client._context.store, None, None).read())
    for tool in ("session.upload", "session.download"):
        start, end = (it for it in entries if it["tool"] == tool)
        assert (start["phase"], end["phase"], end["status"]) == ("start", "end", "ok")
        assert client.get_call(end["id"]).result().worker in workers
    assert [it.name for it in folder.iterdir()] == ["source"]
    session.close()


def test_transfers_survive_trouble_with_redis_and_small_calls_connect_nothing(fleet, folder, monkeypatch):
    admin = fleet.redis.admin
    with closing(Proxy(fleet.redis)) as proxy:
        fleet.worker()
        session = fleet.client(proxy.url).session("moving", cwd=folder)

        def drop_subscribers():
            return admin.client_kill_filter(_type="pubsub")

        def lose_traffic():
            """Discard what Redis sends the client, until the worker has published more."""
            before = admin.info("commandstats")["cmdstat_publish"]["calls"]
            proxy.passes_replies = False
            eventually(lambda: admin.info("commandstats")["cmdstat_publish"]["calls"] > before + 2)
            proxy.reset_connections()
            proxy.mend()

        assert move_both_ways(session, drop_subscribers) >= 4
        move_both_ways(session, lose_traffic)

        eventually(lambda: len(admin.pubsub_channels("*:mailbox:*")) == 2, "only the shared mailboxes")
        with monkeypatch.context() as patch:  # as if Redis had no room for a dedicated mailbox
            patch.setattr(mailbox, "BULK_BYTES", len(DATA) * 2)
            session.download("source", "copy")
        assert Path("copy").read_bytes() == DATA

        Path("small").write_text("small")
        subscriptions = admin.info("commandstats")["cmdstat_subscribe"]["calls"]
        for _ in range(5):
            assert session.upload("small", "copy").size == session.download("copy", "small").size == 5
        assert admin.info("commandstats")["cmdstat_subscribe"]["calls"] == subscriptions
        session.close()
