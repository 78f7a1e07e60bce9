"""Uploads and downloads on the local backend, where a test can see both sides."""

import asyncio
import errno
import gzip
import io
import itertools
import os
import pty
import random
import signal
import stat
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing, suppress
from pathlib import Path

import pytest

from hermes_tasks import AsyncClient, HermesTasksError, TransferError
from hermes_tasks.client import file_bytes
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
        content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
        return mode, path.lstat().st_mtime_ns, content

    return {str(it.relative_to(root)): describe(it) for it in [Path(root), *Path(root).rglob("*")]}


@BOTH_WAYS
def test_a_folder_keeps_its_modes_times_names_and_links(session, direction):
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
    for source, destination, words, code in [
        ("missing", "new/good", "No such file", errno.ENOENT),
        ("pipe", "good", "neither a file nor a folder", errno.EINVAL),
        ("source", "pipe", "is not replaced", errno.EINVAL),
        ("tree", "good", "good is not a folder", errno.ENOTDIR),
        ("source", "good/", "Not a directory", errno.ENOTDIR),
        ("source", "x" * 300, "too long", errno.ENAMETOOLONG),
        ("", "good", "is not a path", errno.ENOENT),
        ("source", "a\0", "is not a path", errno.EINVAL),
    ]:
        with pytest.raises(TransferError, match=words) as raised:
            getattr(session, direction)(source, destination)
        assert raised.value.errno == code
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


def test_a_downloaded_virtual_environment_runs(session):
    Tools(session).sh(f"{sys.executable} -m venv --without-pip venv")
    for _ in range(2):
        assert session.download("venv", "results/").skipped == []
    printed = subprocess.check_output(["results/venv/bin/python3", "-c", "import sys; print(sys.prefix)"])
    assert printed.decode().strip() == os.path.abspath("results/venv")


def test_a_link_is_copied_as_a_link_and_never_written_through(shared, session):
    Path("tree").mkdir()
    Path(".ssh").mkdir()
    Path(".ssh/key").write_text("secret")
    links = {"key": os.path.abspath(".ssh/key"), "keys": "../.ssh"}
    for name, text in links.items():
        os.symlink(text, f"tree/{name}")
    assert (len(session.download("tree", "careful").skipped), os.listdir("careful")) == (2, [])
    assert session.upload("tree", "up").size == session.download("tree", "down", trust_links=True).size == 0
    assert described("up") == described("down") == described("tree")

    os.unlink("tree/key")
    os.unlink("tree/keys")
    Path("tree/key").write_text("new")
    for move, copy in [(session.upload, "up"), (session.download, "down")]:
        move("tree/.", copy)
        assert (Path(copy, "key").is_symlink(), Path(copy, "key").read_text()) == (False, "new")
    Path("tree/keys").mkdir()
    Path("tree/keys/key").write_text("new")
    for move, copy in [(session.upload, "up"), (session.download, "down")]:
        with pytest.raises(TransferError, match="keys is not a folder but a link"):
            move("tree/.", copy)
    assert Path(".ssh/key").read_text() == "secret"


def test_a_sensitive_name_counts_behind_a_linked_folder(session):
    Path("dotfiles/gh").mkdir(parents=True)
    Path("dotfiles/gh/hosts.yml").write_text("token")
    os.symlink("dotfiles", ".config")
    skipped = ["'gh' is a sensitive path of the host, and was left out."]
    assert (
        session.download(".config", "copy").skipped
        == session.upload("dotfiles/.", ".config").skipped
        == skipped
    )


def test_python_does_not_run_the_bytecode_of_a_replaced_module(session):
    run = f"env -u PYTHONDONTWRITEBYTECODE {sys.executable} -c 'import module'"
    for number in "12":
        Path("draft").write_text(f"print({number})")
        os.utime("draft", (1, 1))
        session.upload("draft", "module.py")
        assert Tools(session).sh(run) == number


def test_file_objects_of_any_kind(session):
    reports = []
    with subprocess.Popen(["cat", "source"], stdout=subprocess.PIPE) as cat:
        sent = session.upload(cat.stdout, "new/piped", progress=lambda *it: reports.append(it))
    assert (sent.path, sent.size, Path(sent.path).read_bytes()) == (
        os.path.abspath("new/piped"),
        len(DATA),
        DATA,
    )
    assert (reports[0][1], reports[-1]) == (0, (len(DATA), len(DATA)))

    os.chmod("good", 0o751)
    with open("source", "rb") as file:
        file.seek(-3, os.SEEK_END)
        session.upload(file, "good")
        assert session.upload(file, "new").path == os.path.abspath("new/source")
    assert (Path("good").read_bytes(), stat.S_IMODE(os.stat("good").st_mode)) == (DATA[-3:], 0o751)
    session.upload(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"unzipped"))), "good")

    with open("joined", "wb") as file:
        assert [session.download(it, file).size for it in ("source", "good")] == [len(DATA), 8]
        assert Path("joined").read_bytes() == DATA + b"unzipped"


def test_a_bad_file_object_is_explained_and_changes_nothing(session):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() > 2_000_000:
                raise OSError(errno.EIO, "The tape has torn")
            return super().read(size)

    with tempfile.NamedTemporaryFile("w+") as wrapped, open("/dev/full", "wb", 0) as full:
        for bad, words in [(io.StringIO("x"), "text mode"), (wrapped, "text mode"), (7, "path or a binary")]:
            with pytest.raises(TypeError, match=words):
                session.upload(bad, "good")
            with pytest.raises(TypeError, match=words):
                session.download("good", bad)
        for move, source, destination, code in [
            (session.upload, Failing(DATA), "good", errno.EIO),
            (session.upload, io.BytesIO(b"x"), None, errno.EISDIR),
            (session.download, ".", io.BytesIO(), errno.EISDIR),
            (session.upload, full, "good", errno.EBADF),
            (session.download, "source", full, errno.ENOSPC),
        ]:
            with pytest.raises(TransferError) as raised:
                move(source, destination)
            assert raised.value.errno == code
    assert nothing_has_changed()


def test_the_byte_calls_are_audited_and_obey_the_path_rules_and_plan_mode(shared, session):
    Path(".env").write_text("secret")
    os.symlink(".env", "link")
    for path in (".env", "link"):
        with pytest.raises(PermissionError, match="is refused"):
            session.read_bytes(path)
        with pytest.raises(PermissionError, match="is refused"):
            session.write_bytes(path, b"new")
    assert (session.write_bytes("good", b"new"), Path(".env").read_text()) == (3, "secret")
    ends = [it for it in audit_entries(shared, session.id) if it["phase"] == "end"]
    assert [(it["tool"], it["summary"], it["decision"]) for it in (ends[0], ends[-1])] == [
        ("session.read_bytes", ".env", "deny"),
        ("session.write_bytes", "good", "allow"),
    ]
    planner = session.delegate("planning", plan_mode=True, toolsets=[])
    with pytest.raises(PermissionError, match="plan mode"):
        planner.write_bytes(Path("good").absolute(), b"newer")
    assert planner.read_bytes(Path("good").absolute()) == b"new"


def test_the_byte_calls_on_odd_paths(session, monkeypatch):
    os.symlink("loop", "loop")
    os.symlink("made/later", "dangling")
    os.mkfifo("pipe")
    with open("huge", "wb") as file:
        file.truncate(file_bytes.MAX_READ_BYTES + 1)
    read, write = session.read_bytes, lambda path: session.write_bytes(path, b"new")
    for use, path, code in [
        (read, "huge", errno.EFBIG),
        (read, "/dev/zero", errno.EINVAL),
        (read, "dangling", errno.ENOENT),
        (read, "", errno.ENOENT),
        (write, "pipe", errno.EINVAL),
        (write, "loop", errno.ELOOP),
        (write, "missing/", errno.EISDIR),
    ]:
        with pytest.raises(OSError, match=f"Errno {code}"):
            use(path)
    with pytest.raises(TypeError):
        session.write_bytes("good", "text")
    odd = os.fsdecode(b"-a \"b'\n$(c) %41\\\xff")
    assert [write("dangling"), write(odd), read("made/later"), read(odd)] == [3, 3, b"new", b"new"]
    assert read("/proc/version") == Path("/proc/version").read_bytes()
    monkeypatch.setattr(file_bytes, "MAX_READ_BYTES", 1 << 20)  # as if the guest ignored the limit
    with pytest.raises(OSError, match="over 1 MiB"):
        read("source")


def test_a_cancelled_write_leaves_the_old_content(shared, session, monkeypatch):
    move_chunk = file_bytes._WriteBytes._move_chunk

    def interrupt_midway(job):
        if job._files.done > len(DATA) / 2:
            raise KeyboardInterrupt
        move_chunk(job)

    monkeypatch.setattr(file_bytes._WriteBytes, "_move_chunk", interrupt_midway)
    with pytest.raises(KeyboardInterrupt):
        session.write_bytes("good", DATA)
    assert (final_status(shared, session.id), nothing_has_changed()) == ("cancelled", True)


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
            await async_session.upload(io.BytesIO(DATA), "good")
            await async_session.write_bytes("new/copy", await async_session.read_bytes("good"))
            await async_session.download("new/copy", buffer := io.BytesIO())
            assert buffer.getvalue() == DATA
            with pytest.raises(FileNotFoundError):
                await async_session.read_bytes("missing")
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
