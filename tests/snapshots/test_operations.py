"""The five operations, under default settings: sandboxes, and two workers with neither a disk nor a store."""

import asyncio
import json
import pickle
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest

from hermes_tasks import AsyncClient, SnapshotError, UnknownSessionError, UnknownSnapshotError
from hermes_tasks.client import internal
from hermes_tasks.store.audit import AuditReader
from support.machine import open_folder
from support.pages import Bash, Terminal, assert_printed, block, output_of, python
from support.services import Fleet
from support.sessions import Tools
from support.sites import Confined
from support.snapshot_model import run_scenario
from support.snapshot_pauses import Pauses
from support.waiting import TIMEOUT, eventually

SECRET = "ghp_" + "a1B2" * 9
STATE = "cat a ~/h; echo $STAGE"


@pytest.fixture(scope="module")
def pair():
    with Confined() as site, open_folder() as folder, closing(Fleet(folder, site)) as fleet:
        del site.terminal["confine"]
        fleet.pauses = Pauses(folder)
        (folder / "project").mkdir()
        profiles = {
            "default": {},
            "borrowing": {"terminal": {"cwd": str(folder / "project")}},
            "limited": {"limits": {"session": {"calls_per_minute": 1}}},
        }
        for name in ("one", "two"):
            fleet.start_worker(name, profiles=profiles, pool={}, state=name, env=fleet.pauses.env)
        for worker in fleet.workers:
            worker.ready()
        fleet.gateway = fleet.client()
        yield fleet
        assert not any("Traceback" in it.log for it in fleet.workers)


@pytest.fixture
def open_session(pair):
    return lambda name=None, **options: pair.gateway.session(name or new_id(), **options)


def new_id():
    return uuid.uuid4().hex


def sh(session, command):
    return Tools(session).sh(command)


def set_state(session, text):
    """Write to each of the three parts. The files' content is unique, so it shares no pack."""
    sh(session, f"echo {text} {session.id} > a; echo {text} at home {session.id} > ~/h; export STAGE={text}")
    return sh(session, STATE)


@contextmanager
def fails(reason, match=None):
    with pytest.raises(SnapshotError, match=match) as raised:
        yield raised
    error = raised.value.result.error
    assert error.details.get("reason", error.code) == reason


def is_live(fleet, session):
    return next(it.is_live for it in fleet.gateway.sessions() if it.id == session.id)


def list_packs(fleet):
    return set(fleet.folder.glob("*/store/*/packs/*"))


def damage(fleet, text):
    """Change a byte of the stored chunk that has `text`, and return the pack's name."""
    (pack,) = (it for it in list_packs(fleet) if text.encode() in it.read_bytes())
    pack.chmod(0o600)
    pack.write_bytes(pack.read_bytes().replace(text.encode(), b"?" + text.encode()[1:]))
    return pack.name


def test_edits_snapshots_restores_and_forks_agree_with_a_plain_copy(open_session, tmp_path):
    run_scenario(open_session(), tmp_path, seed=1)


def test_a_restore_brings_back_all_three_parts_and_can_be_undone(pair, open_session):
    session = open_session()
    child, old = session.delegate("child"), set_state(session, "old")
    snapshot = session.snapshot()
    assert abs((datetime.now(UTC) - snapshot.time).total_seconds()) < TIMEOUT
    assert (snapshot.name, snapshot.size) == (None, len(old) - len("old"))
    new = set_state(session, "new")
    session.call("read_file", {"path": "a"})

    undo = child.restore(snapshot.id)
    assert session.read_bytes("a").startswith(b"old")  # this does not use up the notice
    written = session.call("write_file", {"path": "a", "content": f"old {session.id}\n"})
    assert "were put back to a snapshot" in written.notices[0]
    assert "changed" in json.dumps(written.value) + " ".join(written.notices[1:])  # since the model read it
    assert "were put back" in Tools(child).terminal(command="true").text
    assert (sh(session, STATE), Tools(session).terminal(command="true").notices) == (old, [])

    redo = session.restore(undo)
    session.close()
    session = open_session(session.id)
    assert session.snapshots() == [snapshot, undo, redo]
    assert not is_live(pair, session)
    first = Tools(session).terminal(command=STATE)
    assert (first.value["output"], "were put back" in first.text) == (new, True)


def test_names_and_paths_are_exact(pair, open_session):
    session, other = open_session(), open_session()
    name = f"../a b/\n\0é {SECRET}"
    first = session.snapshot(name)
    sh(session, f"export HIDDEN=in-the-store; touch {SECRET}; seq -f %0200g 600 | xargs touch")
    second = session.snapshot(name)
    assert [it.name for it in session.snapshots()] == [name, name]
    assert not session.changes(name)
    assert session.changes(first).added == [*(f"{it:0200}" for it in range(1, 601)), SECRET]
    assert session.snapshot(first.id).name == first.id
    assert session.changes(first.id)  # an id wins over a name

    for unknown in ("", "other", "\udcff", "x" * 10**6, "../heads", second, second.id):
        with pytest.raises(UnknownSnapshotError, match="has no snapshot") as raised:
            other.restore(unknown)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    for bad in ("", "x" * 201, "\udcff"):
        with pytest.raises(ValueError, match="name"):
            session.snapshot(bad)
    for operation in (session.snapshot, session.changes, session.restore, session.fork):
        with pytest.raises(TypeError):
            operation(1)
    assert other.snapshots() == []
    assert not is_live(pair, other)

    audit = repr(list(AuditReader(pair.gateway._context.store, None, None).read()))
    assert "session.snapshot" in audit
    assert SECRET not in audit


def test_a_fork_has_the_files_and_the_settings_and_no_wider_scope(pair, open_session):
    def lookup():
        """Return a word."""
        return "found"

    source = open_session(
        toolsets=["terminal", "file"], env={"CI": "yes"}, labels={"user": "u1"}, gateway_tools=[lookup]
    )
    old = set_state(source, "old")
    snapshot = source.snapshot()
    source.close()
    source = open_session(source.id, toolsets=["terminal", "file"], env={"CI": "yes"}, gateway_tools=[lookup])
    packs, forks = list_packs(pair), [source.fork(f"{new_id()}\udcff", snapshot) for _ in range(2)]
    assert not any(source.id.encode() in it.read_bytes() for it in list_packs(pair) - packs)
    assert [it.is_live for it in pair.gateway.sessions(labels={"user": "u1"})] == [False] * 3
    assert forks[0].definitions() == source.definitions()
    assert forks[0].call("tool_call", {"name": "lookup", "arguments": {}}).value == "found"

    source.delegate("reader", toolsets=["file"], plan_mode=True)
    reader = source.delegate("reader", toolsets=[], additional_tools=["read_file"], plan_mode=True)
    narrow = reader.fork(new_id(), snapshot)
    for session in (narrow, open_session(narrow.id), narrow.delegate("c", additional_tools=["read_file"])):
        assert session.definitions() == reader.definitions() == []
    with fails("blocked", "plan mode"):
        narrow.restore("any")

    source.delete()
    assert sh(forks[1], f"{STATE}; echo $CI") == f"{old}\nyes"
    assert forks[1].snapshots() == open_session(source.id).snapshots() == []


def test_a_fork_takes_only_a_free_id(pair, open_session):
    sources = [open_session() for _ in range(2)]
    for source in sources:
        source.write_bytes("a", source.id.encode())
    name, barrier = new_id(), threading.Barrier(len(sources))

    def try_fork(source):
        barrier.wait()
        try:
            return source.fork(name).read_bytes("a").decode()
        except SnapshotError as error:
            return error.result.error.details["reason"]

    with ThreadPoolExecutor(len(sources)) as threads:
        outcomes = list(threads.map(try_fork, sources))
    assert outcomes.count("session_exists") == 1
    (winner,) = (it for it, outcome in zip(sources, outcomes, strict=True) if outcome == it.id)

    only_snapshots = open_session()
    only_snapshots.snapshot("empty")
    for closed in (only_snapshots, open_session(name)):
        closed.close()
    for taken in (name, winner.id, open_session().id, only_snapshots.id):
        with fails("session_exists", "is open or has files"):
            winner.fork(taken)
    assert [it.name for it in open_session(only_snapshots.id).snapshots()] == ["empty"]
    assert open_session(name).read_bytes("a").decode() == winner.id

    open_session(name).delete()
    with fails("unknown_snapshot"):
        sources[0].fork(name, "missing")
    with pytest.raises(UnknownSessionError):
        open_session(name, create=False)
    sources[0].write_bytes("a", b"again")
    assert sources[0].fork(name).read_bytes("a") == b"again"


def test_a_borrowed_folder_is_read_with_the_path_rules_and_never_restored_over(pair, open_session):
    project = pair.folder / "project"
    (project / "a").write_text("old")
    (project / ".env").write_text("KEY=hidden")
    session = open_session(cwd=project)
    snapshot = session.snapshot()
    (project / "a").write_text("new!")
    (project / ".netrc").write_text("hidden")
    assert vars(session.changes(snapshot)) == {"added": [], "modified": ["a"], "deleted": []}
    with fails("borrowed_folder", "never restored over"):
        session.restore(snapshot)
    assert sh(session.fork(new_id(), snapshot), "ls -A; cat a; echo fork > a") == "a\nold"
    assert ((project / "a").read_text(), session.snapshots()) == ("new!", [snapshot])
    with fails("borrowed_folder", "same folder"):
        open_session(profile="borrowing").fork(new_id())


def test_the_operations_count_against_the_limits(open_session):
    session = open_session(profile="limited", toolsets=[])
    assert session.snapshots() == []
    with fails("overloaded"):
        session.snapshots()


@pytest.mark.parametrize("text", ["old", "old at home"])
def test_a_damaged_restore_changes_no_part(pair, open_session, text):
    session = open_session()
    set_state(session, "old")
    snapshot, new = session.snapshot("start"), set_state(session, "new")
    inodes, pack = sh(session, "ls -i a ~/h"), damage(pair, f"{text} {session.id}")
    with fails("damaged_object", f"packs/{pack} .* Nothing was changed"):
        session.restore(snapshot)
    result = Tools(session).terminal(command=f"{STATE}; ls -i a ~/h")
    assert (result.value["output"], result.notices, session.snapshots()) == (
        f"{new}\n{inodes}",
        [],
        [snapshot],
    )


def test_a_restore_removes_no_file_whose_stored_copy_is_damaged(pair, open_session, caplog):
    session = open_session()
    empty, new = session.snapshot("same"), set_state(session, "new")
    later = session.snapshot("same")
    damage(pair, f"new {session.id}")
    session.restore(session.restore(empty))
    assert sh(session, STATE) == new

    (record,) = pair.folder.glob(f"*/store/*/sessions/*/snapshots/{later.id}")
    record.chmod(0o600)
    record.write_text("damaged")
    for reference in (later, "same"):
        with fails("damaged_object", later.id):
            session.restore(reference)
    assert len(session.snapshots()) == 3
    assert later.id in caplog.text


def test_a_file_that_changes_during_a_restore_is_not_lost(pair, open_session):
    session = open_session()
    old, snapshot = set_state(session, "old"), session.snapshot()
    set_state(session, "new")
    with ThreadPoolExecutor(1) as thread:
        pair.pauses.set(session.id, "home")
        restoring = thread.submit(session.restore, snapshot)
        with pair.pauses.reached(session.id, "home"):
            session.exec("echo late >> ~/h")
        undo = restoring.result(TIMEOUT)
        assert (sh(session, STATE), session.snapshots()) == (old, [snapshot, undo])
        redo = session.restore(undo)
        assert sh(session, "cut -c-4 a ~/h") == "new \nnew \nlate"

        pair.pauses.set(session.id, "home")
        restoring = thread.submit(session.restore, snapshot)
        for _ in range(4):
            with pair.pauses.reached(session.id, "home"):
                session.exec("echo more >> ~/h")
                pair.pauses.set(session.id, "home")
        with fails("files_changing", "'h' keeps changing.* Nothing was changed"):
            restoring.result(TIMEOUT)
    assert sh(session, "cut -c-3 a; wc -l < ~/h; echo $STAGE") == "new\n6\nnew"
    assert session.snapshots() == [snapshot, undo, redo]


def test_a_store_that_is_down_fails_each_operation_and_changes_nothing(pair, open_session):
    session, name = open_session(), new_id()
    snapshot, new = session.snapshot(), set_state(session, "new")
    store = pair.folder / Tools(session).terminal(command="true").worker / "store"
    with ThreadPoolExecutor(1) as thread:
        pair.pauses.set("default", "head")
        forking = thread.submit(session.fork, name, snapshot)
        with pair.pauses.reached("default", "head"):
            away = store.rename(store.with_name("away"))
            store.touch()
        operations = [forking.result, session.snapshot, session.snapshots, lambda: session.restore(snapshot)]
        for operation in operations:
            with fails("store_unavailable", "store"):
                operation()
    assert pair.command("changes", snapshot.id, "--session", session.id).returncode == 125
    store.unlink()
    away.rename(store)
    assert (sh(session, STATE), session.snapshots()) == (new, [snapshot])
    assert name not in [it.id for it in pair.gateway.sessions()]
    assert sh(session.fork(name), STATE) == new


def test_the_asyncio_client_and_a_cancelled_fork(pair, open_session):
    async def main():
        async with AsyncClient(pair.redis.url) as client:
            session = await client.session(new_id())
            snapshot = await session.snapshot("empty")
            await session.write_bytes("a", b"text")
            assert (await session.changes(snapshot)).added == ["a"]
            undo = await session.restore("empty")
            assert await session.snapshots() == [snapshot, undo]
            assert await (await session.fork(new_id(), undo)).read_bytes("a") == b"text"

            pair.pauses.set("default", "head")
            forking = asyncio.create_task(session.fork(name, undo))
            with await asyncio.to_thread(pair.pauses.reached, "default", "head"):
                forking.cancel()
                await asyncio.to_thread(eventually, lambda: any(map(is_cancelled, pair.keys("call:*"))))

    def is_cancelled(key):
        return key.count(":") == 2 and pair.redis.admin.hmget(key, "operation", "cancel") == [
            "fork",
            "requested",
        ]

    name = new_id()
    asyncio.run(main())
    eventually(lambda: name not in [it.id for it in pair.gateway.sessions()], "the fork to be removed")


def test_the_manual(pair, open_session, capsys, short_path):
    names = python("snapshots", "session.changes(", client=pair.gateway)
    assert_printed(capsys.readouterr().out, output_of("snapshots", "session.changes("))
    python("snapshots", "session.fork(", **names)
    assert_printed(capsys.readouterr().out, output_of("snapshots", "session.fork("))

    with closing(Bash(Terminal(short_path, HERMES_TASKS_BROKER_URL=pair.redis.url))) as bash:
        printed = bash.run(block("snapshots", "hermes-tasks snapshots"))
    assert_printed(printed, output_of("snapshots", "hermes-tasks snapshots"))


def test_json_and_errors_on_the_command_line(pair, open_session):
    session = open_session()
    snapshot = session.snapshot("start")
    session.write_bytes("\udcff\n", b"")

    def run(*arguments, session=session.id):
        return pair.command(*arguments, "--session", session, "--json")

    assert json.loads(run("changes", "start").stdout)["added"] == ["\udcff\n"]
    (listed,) = json.loads(run("snapshots").stdout)
    assert (listed["id"], datetime.fromisoformat(listed["time"])) == (snapshot.id, snapshot.time)
    unknown, missing = run("restore", "other"), run("snapshot", session="missing")
    assert (unknown.returncode, unknown.stderr) == (2, "hermes-tasks: The session has no snapshot 'other'.\n")
    assert (missing.returncode, "no session 'missing'" in missing.stderr) == (2, True)


def test_the_command_line_leaves_a_closed_session_closed(pair, open_session):
    source, client = open_session(), pair.gateway
    source.write_bytes("a", b"kept")
    source.close()
    name = f"{source.id}-fork"
    assert pair.command("fork", name, "--session", source.id).returncode == 0
    eventually(lambda: not any(it.is_live for it in client.sessions() if it.id == source.id), "its end")
    for id in (source.id, name):
        session = client.session(id, toolsets=[], additional_tools=["terminal"])
        assert Tools(session).sh("cat a") == "kept"
    session.delete()

    # A gateway that opens it during a command sets its scope, and keeps it open.
    client.session(source.id).close()
    provisional = internal.open_provisionally(client, "default", source.id)
    session = client.session(source.id, toolsets=[], additional_tools=["terminal"])
    assert not internal.close_if_provisional(provisional)
    assert Tools(session).sh("cat a") == "kept"
    assert client.session(source.id).call("read_file", {"path": "a"}).status != "ok"
