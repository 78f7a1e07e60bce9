"""Uploads and downloads on the local backend, where a test can see both sides."""

import asyncio
import itertools
import os
import pty
import random
import signal
import stat
import subprocess
import uuid
from contextlib import closing, suppress
from pathlib import Path

import pytest

from hermes_tasks import AsyncClient, HermesTasksError
from hermes_tasks.store import audit
from hermes_tasks.store.mailbox import Link, LinkTable
from support.machine import COMMAND, open_folder
from support.services import Fleet, clean_environment, run_command
from support.sessions import Tools
from support.waiting import TIMEOUT, eventually

pytestmark = pytest.mark.xdist_group(__name__)
DATA = random.Random(1).randbytes(6_000_000)
BOTH_WAYS = pytest.mark.parametrize("direction", ["upload", "download"])


@pytest.fixture(scope="module")
def shared():
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        fleet.worker(profiles={"default": {}, "hasty": {"terminal": {"timeout": 1}}})
        fleet.gateway = fleet.client()
        fleet.parent = fleet.gateway.session("parent")
        yield fleet
        assert "Traceback" not in fleet.workers[0].log


@pytest.fixture
def session(shared, tmp_path, monkeypatch):
    """A session that works in this process's directory, so the same paths serve both directions."""
    monkeypatch.chdir(tmp_path)
    Path("source").write_bytes(DATA)
    Path("good").write_text("old")
    with closing(shared.parent.delegate(uuid.uuid4().hex)) as child:
        Tools(child).sh(f"cd {tmp_path}")
        yield child


def nothing_has_changed():
    eventually(lambda: sorted(os.listdir()) == ["good", "source"], "the draft to go")
    return Path("good").read_text() == "old"


def audit_entries(fleet, session_id):
    entries = audit.AuditReader(fleet.gateway._context.store, None, None).read()
    return [it for it in entries if it["session"] == session_id and it["tool"].startswith("session.")]


def final_status(fleet, session_id):
    (last,) = eventually(lambda: [it for it in audit_entries(fleet, session_id) if it["phase"] == "end"][-1:])
    return last["status"]


def described(root):
    def describe(path):
        mode = path.lstat().st_mode
        return mode, os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()

    return {str(it.relative_to(root)): describe(it) for it in [Path(root), *Path(root).rglob("*")]}


@BOTH_WAYS
def test_a_folder_keeps_its_modes_names_and_links(session, direction):
    odd = os.fsdecode(b"-a \"b'\n$(c) %41\\\xff")
    tree = Path(odd)
    (tree / "empty/deeper").mkdir(parents=True)
    (tree / "locked").mkdir()
    for name, mode in {odd: 0o600, "x" * 255: 0o755, "locked/\u2603": 0o444}.items():
        (tree / name).write_bytes(b"\0\r\n\xff")
        (tree / name).chmod(mode)
    (tree / "nothing").touch()
    (tree / "empty/link").symlink_to("../nothing")
    (tree / "locked").chmod(0o555)
    moved = getattr(session, direction)(odd, "copies/")
    assert (moved.path, moved.size, moved.skipped) == (os.path.abspath(f"copies/{odd}"), 12, [])
    assert described(moved.path) == described(tree)


@BOTH_WAYS
def test_what_a_destination_means(session, direction):
    move = getattr(session, direction)
    Path("tree/sub").mkdir(parents=True)
    Path("tree/sub/a").write_text("a")
    Path("alias").symlink_to("good")
    cases = [
        ("good", "new/name", "new/name"),
        ("alias", "new", "new/alias"),
        ("good", "made/", "made/good"),
        ("new/name", None, "name"),
        ("tree/", "copy", "copy"),
        ("tree", "new", "new/tree"),
        ("tree/.", "made", "made"),
        (".", None, "."),
    ]
    assert [os.path.relpath(move(*it[:2]).path) for it in cases] == [it[2] for it in cases]
    assert sorted(os.listdir("made")) == ["good", "sub"]
    assert (Path("new/alias").is_symlink(), Path("new/alias").read_text()) == (False, "old")

    Path("tree/sub/a").write_text("changed")
    Path("new/tree/sub/mine").touch()
    move("tree", "new")
    assert sorted(os.listdir("new/tree/sub")) == ["a", "mine"]
    assert Path("new/tree/sub/a").read_text() == "changed"


@BOTH_WAYS
def test_bad_paths_are_explained_and_change_nothing(session, direction):
    os.mkfifo("pipe")
    os.mkdir("tree")
    for source, destination, words in [
        ("missing", "new/good", "No such file"),
        ("pipe", "good", "neither a file nor a folder"),
        ("source", "pipe", "is not replaced"),
        ("tree", "good", "good is not a folder"),
        ("source", "good/", "Not a directory"),
        ("", "good", "is not a path"),
        ("source", "a\0", "is not a path"),
    ]:
        with pytest.raises(HermesTasksError, match=words):
            getattr(session, direction)(source, destination)
    os.unlink("pipe")
    os.rmdir("tree")
    assert nothing_has_changed()


def test_sensitive_paths_special_files_and_outward_links(shared, session, caplog):
    Path("tree/.ssh").mkdir(parents=True)
    for name in ("tree/.env", "tree/.ssh/key", "tree/plain"):
        Path(name).write_text("x")
    os.mkfifo("tree/pipe")
    os.symlink("../good", "tree/out")
    os.symlink("tree/.ssh", "door")
    assert len(session.upload("tree", "up").skipped) == 3
    assert len(session.download("tree", "down").skipped) == 4
    assert (sorted(os.listdir("up")), os.listdir("down")) == (["out", "plain"], ["plain"])
    assert "'.env' is a sensitive path of the host, and was left out." in caplog.messages

    for move, *paths in [
        (session.upload, "good", "door"),
        (session.upload, "tree/.env"),
        (session.download, "tree/.env"),
        (session.download, "door/key"),
    ]:
        with pytest.raises(HermesTasksError, match="is refused"):
            move(*paths)
    ends = [it for it in audit_entries(shared, session.id) if it["phase"] == "end"]
    assert [(it["tool"], it["summary"], it["decision"], it["status"]) for it in ends[:3]] == [
        ("session.upload", "tree -> up", "allow", "ok"),
        ("session.download", "tree -> down", "allow", "ok"),
        ("session.upload", "good -> door", "deny", "denied"),
    ]


def test_plan_mode_stops_an_upload_and_scope_stops_nothing(session, tmp_path):
    assert session.delegate("bare", toolsets=[]).upload("good", tmp_path / "a").size == 3
    planner = session.delegate("planner", plan_mode=True)
    with pytest.raises(HermesTasksError, match="plan mode"):
        planner.upload("good", tmp_path / "b")
    planner.download(tmp_path / "a", "c")
    assert sorted(os.listdir()) == ["a", "c", "good", "source"]


@BOTH_WAYS
def test_other_calls_go_on_and_redis_keeps_no_chunk(shared, session, direction):
    reports, admin = [], shared.redis.admin
    written = admin.info("persistence")["aof_current_size"]

    def progress(done, total):
        reports.append((done, total, Tools(session).sh("wc -c < good")))

    getattr(session, direction)("source", "good", progress=progress)
    assert Path("good").read_bytes() == DATA
    assert reports[0][0] < len(DATA)
    assert (reports[0][1:], reports[-1]) == ((len(DATA), "3"), (len(DATA), len(DATA), str(len(DATA))))
    assert admin.info("persistence")["aof_current_size"] - written < len(DATA) / 20
    eventually(lambda: len(admin.pubsub_channels("*mailbox*")) == 2, "only the shared mailboxes to be left")


@BOTH_WAYS
def test_a_transfer_that_is_stopped_leaves_the_old_file(shared, session, direction):
    def cancel(*_):
        call = shared.gateway.get_call(audit_entries(shared, session.id)[-1]["id"])
        call.cancel()
        call.result(TIMEOUT)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        getattr(session, direction)("source", "good", progress=interrupt)
    assert nothing_has_changed()
    assert final_status(shared, session.id) == "cancelled"
    with pytest.raises(HermesTasksError, match="cancelled"):
        getattr(session, direction)("source", "good", progress=cancel)
    assert nothing_has_changed()


@BOTH_WAYS
def test_messages_that_go_missing_are_sent_again(session, monkeypatch, direction):
    dispatch, send, turns = LinkTable.dispatch, Link.send, itertools.count()

    def is_lost():
        return next(turns) in (2, 9, 10, 30)

    monkeypatch.setattr(Link, "send", lambda *it: is_lost() or send(*it))
    monkeypatch.setattr(LinkTable, "dispatch", lambda *it: is_lost() or dispatch(*it))
    getattr(session, direction)("source", "good")
    assert Path("good").read_bytes() == DATA
    assert next(turns) > 30


def test_a_stalled_transfer_times_out(shared, session):
    with closing(shared.gateway.session("hasty", profile="hasty", cwd=os.getcwd())) as hasty:
        with pytest.raises(HermesTasksError, match="stood still"):
            hasty.upload("source", "good", progress=lambda *_: final_status(shared, "hasty"))
        assert nothing_has_changed()


def test_a_transfer_ends_when_its_client_dies(shared, session):
    program = f"""
import os, hermes_tasks
session = hermes_tasks.Client({shared.redis.url!r}).session("doomed", cwd=os.getcwd())
session.upload("source", "good", progress=lambda *_: os.kill(os.getpid(), 9))
"""
    assert subprocess.run([COMMAND[0], "-c", program], timeout=TIMEOUT).returncode == -signal.SIGKILL
    assert final_status(shared, "doomed") == "error"
    assert nothing_has_changed()
    shared.gateway.session("doomed").close()


def test_asyncio_moves_several_at_once_and_cancels_with_its_task(shared, session):
    async def main():
        async with AsyncClient(shared.redis.url) as client:
            async_session = await client.session("asyncio", cwd=os.getcwd())

            async def cancel(*_):
                task.cancel()

            task = asyncio.create_task(async_session.download("source", "good", progress=cancel))
            with pytest.raises(asyncio.CancelledError):
                await task
            assert final_status(shared, "asyncio") == "cancelled"
            assert nothing_has_changed()
            moves = [async_session.upload, async_session.download] * 3
            moved = await asyncio.gather(*(move("source", str(it)) for it, move in enumerate(moves)))
            await async_session.close()
            return moved

    assert [Path(it.path).read_bytes() == DATA for it in asyncio.run(main())] == [True] * 6


def test_the_commands_need_a_broker(session):
    refused = run_command("upload", "source", "--session", "parent")
    assert (refused.returncode, "HERMES_TASKS_BROKER_URL" in refused.stderr) == (2, True)


def test_the_commands_show_a_bar_only_on_a_terminal(shared, session):
    sent = shared.command("upload", "source", "--session", "parent")
    assert (sent.returncode, sent.stderr, Path(sent.stdout.strip()).read_bytes() == DATA) == (0, "", True)
    failed = shared.command("download", "missing", "--session", "parent")
    assert (failed.returncode, "Cannot download 'missing'. No such file" in failed.stderr) == (1, True)

    screen, terminal = pty.openpty()
    argv = [*COMMAND, "download", "source", "good", "--session", "parent", "--broker", shared.redis.url]
    subprocess.run(argv, stderr=terminal, env=clean_environment(), timeout=TIMEOUT, check=True)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as file, suppress(OSError):
        while data := file.read(4096):
            shown += data
    assert b"100%  6.0 MB of 6.0 MB" in shown
    assert Path("good").read_bytes() == DATA
