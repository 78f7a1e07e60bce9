"""Saving and restoring trees with a real guest, in a sandbox. It has no privileges, even for root."""

import os
import random
import socket
import subprocess
import time
from contextlib import suppress

import pytest

from hermes_tasks.backends.sandbox import landlock_launcher
from hermes_tasks.environments.trees import TreeChangedError
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.policy.paths import build_path_rules
from hermes_tasks.protocol.folders import remove_tree
from hermes_tasks.snapshots.manifest import build_empty_tree, iter_chunk_refs
from hermes_tasks.snapshots.packs import PackReader, PackWriter
from support.machine import missing, oldest_python
from support.trees import Transfers, as_root, describe
from support.waiting import eventually

AWKWARD = r"""
mkdir -p empty src/deep/er read-only/inner; echo one > src/a.py; echo two > src/deep/er/b; : > nothing
printf x > $'not-utf8-\xff'; printf y > $'new\nline'; echo z > src.txt; echo z > src-2
head -c 2500000 /dev/urandom > large; ln large src/large-again; ln src/a.py z-again; ln src/a.py src/a2.py
ln -s /etc/passwd outside; ln -s $'../\xfe' src/dangling; ln -s src folder-link; mkfifo -m 640 pipe
echo secret > unreadable; ln unreadable unreadable-too; mkdir locked; echo in > locked/file
echo r > read-only/inner/file; chmod 4751 src.txt; chmod 1777 empty
touch -h -d '2001-02-03 04:05:06.123456789' outside src/deep src/a.py pipe; touch -d 1960-01-01 nothing
chmod 000 unreadable locked; chmod 555 read-only/inner read-only
"""


@as_root
@pytest.mark.parametrize("python", ["this", "3.8"])
def test_every_kind_of_entry_is_kept(open_copy, transfers, python):
    settings = {}
    if python == "3.8":
        settings = {"python": str(oldest_python() or pytest.skip("Python 3.8 is missing.")), "confine": False}
    copy, other = open_copy("first", **settings), open_copy("second", **settings)
    copy.sh(AWKWARD)
    expected = describe(copy.path)
    tree = copy.save()
    assert (describe(copy.path), tree.skipped) == (expected, [])
    assert tree.entries == len(expected)
    assert other.restore(tree) == []
    assert describe(other.path) == expected
    transfers.written.clear()
    assert (copy.save(), other.save().manifest, transfers.written) == (tree, tree.manifest, [])

    copy.sh("chmod -R u+rwx read-only locked; rm -rf src read-only/inner; chmod 555 read-only; mkdir src.d")
    copy.sh(
        "rm large pipe; mkdir -p large/ro; chmod 500 large/ro large; ln -sf / outside; echo 1 > locked/file"
    )
    changed = describe(copy.path)
    current = copy.save()
    copy.restore(tree, current)
    assert describe(copy.path) == expected
    copy.restore(current, copy.save())
    assert describe(copy.path) == changed


@as_root
def test_a_restore_copies_where_it_may_not_rename(copy, open_copy, monkeypatch):
    if not landlock_launcher.abi():
        missing("Landlock")
    copy.sh(f"{AWKWARD} chmod u-s src.txt; truncate -s 3M sparse; rm *-again src/*-again src/a2.py *-too")
    tree, expected = copy.save(), describe(copy.path)
    monkeypatch.setattr(landlock_launcher, "abi", lambda: 1)
    monkeypatch.setattr("hermes_tasks.backends.local.default_sandbox", lambda: "Landlock")
    other = open_copy("second", confine=None)
    other.sh("mkdir -p old/inner; echo 1 | tee old/inner/file large; chmod 500 old/inner; ! ln large old/x")
    other.restore(tree, other.save())
    assert describe(other.path) == expected


def test_a_restore_touches_only_what_differs(copy):
    copy.sh("mkdir -p a/b same; echo 1 | tee a/b/edited a/b/kept a/mode a/time a/deleted same/file")
    tree, before, root = copy.save(), describe(copy.path, identities=True), copy.path.stat().st_ino
    untouched = [copy.path / it for it in ("a/b/kept", "same", "same/file")]
    change_times = [it.stat().st_ctime_ns for it in untouched]
    copy.sh("echo 2 > a/b/edited; chmod 700 a/mode; touch -d 2001-01-01 a/time; rm a/deleted")
    copy.sh("mkdir -p new/empty new/full; echo 3 > new/full/$'\\xff'")
    assert copy.changes(tree) == (["new/empty", "new/full/\udcff"], ["a/b/edited", "a/mode"], ["a/deleted"])
    copy.restore(tree, copy.save())
    after = describe(copy.path, identities=True)
    assert {path for path in before if before[path] != after[path]} <= {b"a/b/edited", b"a/deleted"}
    assert (copy.changes(tree), copy.save(), copy.path.stat().st_ino) == (([], [], []), tree, root)
    assert [it.stat().st_ctime_ns for it in untouched] == change_times


def edit_at_random(folder, rng):
    paths = [folder, *sorted(folder.rglob("*"))]
    paths = [it for it in paths if os.path.realpath(it.parent) == str(it.parent)]
    files = [it for it in paths if it.is_file() and not it.is_symlink()]
    parent = rng.choice([it for it in paths if it.is_dir() and not it.is_symlink()])
    new, old = parent / rng.choice(["a", "a.b", "a-", "b", "c"]), rng.choice(paths)
    action = rng.choice(
        ["write"] * 3 + ["folder"] * 3 + ["link"] * 2 + ["symlink", "move", "mode", "time", "remove"]
    )
    if action == "remove" and old != folder:
        remove_tree(old)
    elif action == "mode" and old != folder and not old.is_symlink():
        old.chmod(rng.choice([0o755, 0o700, 0o555, 0o640, 0]))
    elif action == "time":
        os.utime(old, ns=(0, rng.randrange(3)), follow_symlinks=False)
    elif action == "write" and files and rng.random() < 0.4:
        rng.choice(files).write_bytes(rng.choice([b"", b"x", b"y"]))
    elif action in ("write", "folder", "symlink", "link", "move"):
        remove_tree(new)
        with suppress(OSError, IndexError):
            {
                "write": lambda: new.write_bytes(rng.choice([b"x", bytes(9000) + b"x", b"y" * 70_000])),
                "folder": new.mkdir,
                "symlink": lambda: new.symlink_to(rng.choice(["missing", "/nowhere"])),
                "link": lambda: os.link(rng.choice(files), new),
                "move": lambda: old != folder and old.rename(new),
            }[action]()


@as_root
def test_any_tree_can_be_restored_over_any_other(copy):
    rng, saved = random.Random(int(os.environ.get("SEED", 1))), []
    for _ in range(int(os.environ.get("ROUNDS", 20))):
        for _ in range(rng.randrange(1, 25)):
            edit_at_random(copy.path, rng)
        expected = describe(copy.path)
        saved.append((copy.save(), expected))
        tree, expected = rng.choice(saved[-8:])
        copy.restore(tree, saved[-1][0])
        assert describe(copy.path) == expected
        assert copy.save() == tree


def test_deep_folders_and_sparse_files_are_kept_cheaply(copy, open_copy, transfers):
    go_down = "import os\nfor _ in range(2100): os.makedirs('dd', exist_ok=True); os.chdir('dd')\n"
    copy.sh(f"python3 -c \"{go_down}open('f', 'w').write('deep')\"; echo beside > dd/dd/z")
    with (copy.path / "sparse").open("wb") as file:
        file.truncate(2**40 + 5)
        for offset in (3, 2**20 - 1, 2**20 + 20_000, 2**39):
            os.pwrite(file.fileno(), b"data", offset)
    tree, other = copy.save(), open_copy("second")
    other.restore(tree)
    other.sh(f"python3 -c \"{go_down}assert open('f').read() == 'deep'\"")
    with (other.path / "sparse").open("rb") as file:
        assert os.pread(file.fileno(), 6, 2**20 - 2) == b"\0data\0"
        assert os.fstat(file.fileno()).st_blocks * 512 < 100_000
    transfers.forget("here", "second")
    assert other.save(parent=tree) == tree
    other.restore(build_empty_tree(), tree)
    assert os.listdir(other.path) == []
    remove_tree(copy.path / "dd")  # which pytest could not


def test_what_cannot_be_kept_is_named_and_left_alone(copy, short_path):
    with socket.socket(socket.AF_UNIX) as listener:
        (short_path / "link").symlink_to(copy.path)
        listener.bind(str(short_path / "link" / "socket"))
    empty = copy.save()
    assert (empty.entries, empty.skipped) == (0, [])
    name = "n" * 250
    go_down = f"import os\nfor _ in range(135): os.mkdir('{name}'); os.chdir('{name}')"
    copy.sh(f'echo kept > file; python3 -c "{go_down}"')
    tree = copy.save()
    assert (tree.entries, len(tree.skipped)) == (131, 1)
    copy.restore(empty, tree)
    assert sorted(os.listdir(copy.path)) == [name, "socket"]
    remove_tree(copy.path / name)


@as_root
def test_mount_points_and_other_users_files_are_not_touched(open_copy, transfers, tmp_path):
    source = open_copy("source")
    source.sh(
        "mkdir -p outer/mounted; echo new | tee outer/mounted/file $'private\\xff'; ln outer/mounted/file z"
    )
    tree = source.save()
    workspace, host = source.path.with_name("mounts"), tmp_path / "host"
    (workspace / "outer/mounted").mkdir(parents=True)
    (workspace / "outer/extra").touch()
    (private := workspace / "private\udcff").touch(0o600)
    os.chown(private, 1234, 1234)
    host.mkdir()
    (host / "file").write_text("the host's")
    if subprocess.run(["mount", "--bind", host, workspace / "outer/mounted"], check=False).returncode:
        pytest.skip("mounting is not allowed")
    try:
        copy = open_copy("mounts")
        current = copy.save()
        assert (current.entries, current.skipped) == (2, ["private\udcff"])
        assert copy.restore(tree, current) == ["outer/mounted", "private\udcff"]
        assert (workspace / "z").read_text() == "new\n"
        copy.restore(build_empty_tree(), copy.save())
        assert sorted(describe(workspace)) == [
            b"outer",
            b"outer/mounted",
            b"outer/mounted/file",
            b"private\xff",
        ]
        assert (host / "file").read_text() == "the host's"
    finally:
        subprocess.run(["umount", "--lazy", workspace / "outer/mounted"], check=True)


def test_no_link_leads_a_restore_outside(open_copy, tmp_path):
    copy, outside = open_copy("plain", confine=False), tmp_path / "outside"
    copy.sh("mkdir folder; echo inside | tee folder/file file shared; ln folder/file z")
    tree = copy.save()
    outside.mkdir()
    (outside / "file").write_text("inside\n")
    copy.sh(
        f"rm -r folder file shared; ln -s {outside} folder; ln -s {outside}/file; ln {outside}/file shared"
    )
    before = describe(outside)
    copy.restore(tree, copy.save())
    assert (describe(outside), copy.save()) == (before, tree)
    remove_tree(copy.path)
    assert copy.save().entries == 0
    copy.path.symlink_to(outside)
    for action in (copy.save, lambda: copy.restore(tree)):
        with pytest.raises(CallFailedError, match="replaced by a link"):
            action()


def test_a_borrowed_folder_is_read_by_its_rules_and_never_restored_over(open_copy, tmp_path):
    (folder := tmp_path / "borrowed\udcff").mkdir()
    (folder / ".env").write_text("KEY=1")
    (folder / "code").write_text("x")
    copy = open_copy("borrower", confine=False, cwd=str(folder))
    rules = build_path_rules(copy.backend.terminal, [])
    tree = copy.save(path_rules=rules)
    assert (tree.entries, tree.skipped, tree.path) == (1, [], str(folder))
    assert (copy.changes(tree, path_rules=rules), copy.save("home")) == (([], [], []), None)
    with pytest.raises(CallFailedError, match="never restored over"):
        copy.restore(build_empty_tree(), tree)
    with pytest.raises(CallFailedError, match="never restored over"):
        copy.ask("restore_tree", Message, part="workspace", added_bytes=0)


def test_a_restore_loses_nothing_that_was_not_saved(copy):
    copy.sh("mkdir folder; echo 1 | tee file folder/inner")
    first = copy.save()
    copy.sh("rm -r folder; echo 2 > file; mkdir later")
    current = copy.save()
    for change, undo, path in [
        ("echo 3 > later/new", "rm later/new", "later/new"),
        ("echo 3 > folder", "rm folder", "folder"),
        ("touch -r file time; echo 3 > file; touch -r time file; rm time", "true", "file"),
    ]:
        copy.sh(change)
        before = describe(copy.path, identities=True)
        with pytest.raises(TreeChangedError) as caught:
            copy.restore(first, current)
        assert (caught.value.path, describe(copy.path, identities=True)) == (path, before)
        copy.sh(undo)
    with pytest.raises(TreeChangedError):
        copy.restore(first, None)
    copy.restore(first, None, keep_existing=True)
    copy.sh("test $(cat file folder/inner | tr -d '\\n') = 31; test -d later")


@pytest.fixture
def read_bytes(monkeypatch):
    """A list of the sizes of the chunks that the guests send of tiny trees."""
    sizes, add = [], PackWriter.add

    def record(writer, chunk):
        sizes.extend([len(chunk)] if chunk.startswith(b"content") else [])
        return add(writer, chunk)

    monkeypatch.setattr(PackWriter, "add", record)
    return sizes


def test_the_stat_cache_saves_reading_and_hides_no_change(copy, open_copy, transfers, read_bytes, tmp_path):
    def count_reads(copy):
        read_bytes.clear()
        return copy.save() and len(read_bytes)

    copy.sh("echo content 1 | tee a b c; ln a d; touch -d 2001-01-01 *")
    eventually(lambda: count_reads(copy) == 0, "the files to be older than a tick of the clock")
    tree, other = copy.save(), open_copy("second")
    other.restore(tree)
    assert count_reads(other) == 0

    # The same size and the same time, also while another worker saves, and in a copy that is made again.
    another_worker = Transfers(tmp_path, "another-state")
    for number, before in enumerate(["true", "true", "rm b"], 2):
        other.sh(f"{before}; echo content {number} > b; touch -d 2001-01-01 b")
        other.transfers = another_worker if number == 3 else transfers
        assert other.save(parent=tree).digest != tree.digest
        assert other.changes(tree).modified == ["b"]
        tree = other.save()

    for cache in (transfers.worker_store.cache_folder / "trees").iterdir():
        cache.write_bytes(cache.read_bytes().replace(b"b", b"c"))
    assert count_reads(copy) == 4
    transfers.worker_store.snapshot_store.delete_session("first", time.time())
    assert (count_reads(copy), count_reads(copy)) == (4, 0)
    for pack in transfers.packs():
        pack.unlink()
    assert count_reads(copy) == 4
    other.restore(copy.save(), other.save())
    assert describe(other.path) == describe(copy.path)


def test_a_write_through_a_mapping_is_seen_although_it_sets_no_time(copy):
    script = (
        "import mmap, os, time; f = open('db', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 49;"
        "time.sleep(0.1); open('ready', 'w'); open('go').read(); m[0] = 50; open('go').read()"
    )
    copy.sh(f'echo 0 > db; mkfifo go; python3 -c "{script}" > /dev/null 2>&1 &')
    eventually((copy.path / "ready").exists)
    tree = copy.save()
    copy.sh("echo > go; until grep -q 2 db; do sleep 0.01; done")
    assert "db" in copy.changes(tree).modified


def test_files_that_change_during_a_save_do_not_fail_it(copy, open_copy):
    churn = "mkdir -p d/e; seq 300000 > d/e/f; : > d/e/f; mv d g; rm -r g; echo 1 > d; rm d; ln -s / d; rm d"
    copy.sh(f"(until test -e stop; do {churn}; done; rm stop) > /dev/null 2>&1 &")
    for _ in range(10):
        copy.save()
    copy.sh("touch stop; echo last > file; while test -e stop; do sleep 0.01; done")
    (other := open_copy("second")).restore(copy.save())
    assert describe(other.path) == describe(copy.path)


def test_a_few_edits_to_a_large_tree_store_little(copy, open_copy, transfers):
    rng = random.Random(2)
    for number in range(3000):
        (copy.path / str(number % 30)).mkdir(exist_ok=True)
        (copy.path / str(number % 30) / str(number)).write_bytes(rng.randbytes(50))
    tree = copy.save()
    copy.sh("echo new > 1/new; echo changed > 20/20")
    edited = copy.save(parent=tree)
    first, second = transfers.written
    assert second < first / 10
    refs = set(iter_chunk_refs(PackReader(transfers.worker_store.snapshot_store), edited))
    assert len(refs) > 3001
    assert {ref.pack for ref in refs} == {pack.name for pack in transfers.packs()}
    # A worker that has no caches, and shares no chunks, finds them through the parent.
    copy.transfers = Transfers(transfers.store.parent, "another-state")
    assert (copy.save(parent=edited, profile=None), copy.transfers.written) == (edited, [])
