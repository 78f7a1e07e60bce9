"""Runs random edits, snapshots, restores and forks on real sessions, and the same on plain copies.

One program makes each edit and describes the result, both in the session and in its copy.
"""

import ast
import os
import random
import shutil
import subprocess
import sys
from collections import Counter

MAX_SESSIONS = 3
_NAMES = [b"a", b"b", b"a.b", b"a b", b"-c", b"\xff\xfe", b"new\nline", "é".encode()]
_ACTIONS = [
    "write",
    "write",
    "write",
    "overwrite",
    "mkdir",
    "remove",
    "symlink",
    "link",
    "chmod",
    "move",
    "touch",
]
_PROGRAM = """
import ast, hashlib, os, random, shutil, stat, sys

def remove(path):
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)

def make_room(path):
    parts = path.split(b"/")
    for parent in (b"/".join(parts[:count]) for count in range(1, len(parts))):
        if os.path.islink(parent) or not os.path.isdir(parent):
            remove(parent)
            os.mkdir(parent)
            os.chmod(parent, 0o755)
    remove(path)

def are_apart(one, other):
    return not ((one + b"/").startswith(other + b"/") or (other + b"/").startswith(one + b"/"))

def walk(folder=b""):
    for name in sorted(os.listdir(folder or b".")):
        status = os.lstat(folder + name)
        yield folder + name, status
        if stat.S_ISDIR(status.st_mode):
            yield from walk(folder + name + b"/")

def edit(action, path, seed):
    dice, entries = random.Random(seed), list(walk())
    files = [it for it, status in entries if stat.S_ISREG(status.st_mode)]
    file, entry = dice.choice(files or [None]), dice.choice(entries or [[None]])[0]
    if action in ("write", "mkdir", "symlink"):
        make_room(path)
    if action == "write":
        with open(path, "wb") as output:
            output.seek(dice.choice([0, 0, 0, 0, 1500000]))
            output.write(dice.randbytes(dice.choice([0, 1, 10, 10, 5000])))
        os.chmod(path, 0o644)
    elif action == "overwrite" and file:  # it keeps the size and the time
        status = os.stat(file)
        with open(file, "r+b") as output:
            output.write(dice.randbytes(min(status.st_size, 8)))
        os.utime(file, ns=(0, status.st_mtime_ns))
    elif action == "mkdir":
        os.mkdir(path)
        os.chmod(path, dice.choice([0o700, 0o755, 0o1777]))
    elif action == "symlink":
        os.symlink(dice.choice([b"missing", b"..", b"a", b"\\xff"]), path)
    elif action == "remove" and entry:
        remove(entry)
    elif action == "link" and file and are_apart(file, path):
        make_room(path)
        os.link(file, path)
    elif action == "move" and entry and are_apart(entry, path):
        make_room(path)
        os.rename(entry, path)
    elif action == "chmod" and file:
        os.chmod(file, dice.choice([0o600, 0o664, 0o755]))
    elif action == "touch" and file:
        os.utime(file, ns=(0, dice.randrange(2 * 10**18)))

for arguments in ast.literal_eval(sys.stdin.read()):
    edit(*arguments)
found, first_links = {}, {}
for path, status in walk():
    content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            content = hashlib.sha1(file.read()).hexdigest()
    found[path] = (status.st_mode, content, first_links.setdefault(status.st_ino, path), status.st_mtime_ns)
print(found)
"""


class _Pair:
    """A session and its plain copy. `state` is the session's own description of its files."""

    def __init__(self, session, folder):
        self.session, self.folder = session, folder
        self.snapshots = []
        """Each snapshot with its plain copy and the state at its time."""

    def edit(self, edits=()):
        """Make the edits on both sides, and check that they agree in all but their times."""
        argv, given = ["-I", "-S", "-c", _PROGRAM], repr(list(edits)).encode()
        done = self.session.exec(["python3", *argv], stdin=given)
        assert done.exit_code == 0, done.stderr.decode()
        plain = subprocess.check_output([sys.executable, *argv], input=given, cwd=self.folder)
        self.state, expected = (ast.literal_eval(it.decode()) for it in (done.stdout, plain))
        assert {path: it[:3] for path, it in self.state.items()} == {
            path: it[:3] for path, it in expected.items()
        }

    def remember(self, snapshot):
        copy = self.folder.with_name(snapshot.id)
        _copy(self.folder, copy)
        self.snapshots.append((snapshot, copy, self.state))

    def expect(self, copy, state):
        """Check that the session now has exactly these files, with their times."""
        if copy != self.folder:
            _copy(copy, self.folder)
        self.edit()
        assert self.state == state


def run_scenario(session, folder, seed):
    """Run one scenario. The variables `SCENARIO_SEED` and `SCENARIO_STEPS` choose other and longer ones."""
    dice, counts = random.Random(seed + int(os.environ.get("SCENARIO_SEED", "0"))), Counter()
    steps = int(os.environ.get("SCENARIO_STEPS", "25"))
    (folder / "0").mkdir()
    pairs = [_Pair(session, folder / "0")]
    pairs[0].edit(_draw_edits(dice, 20))
    pairs[0].remember(session.snapshot())
    for number in range(1, steps + 1):
        pair = dice.choice(pairs)
        (step,) = dice.choices(["edit", "snapshot", "restore", "fork"], [5, 2, 3, 1])
        step = "snapshot" if step == "restore" and not pair.snapshots else step
        counts[step] += 1
        if step == "edit":
            pair.edit(_draw_edits(dice, dice.randint(1, 12)))
        elif step == "snapshot":
            pair.remember(pair.session.snapshot(dice.choice([None, "name"])))
        elif step == "restore":
            snapshot, copy, state = dice.choice(pair.snapshots)
            assert vars(pair.session.changes(snapshot)) == _compare(state, pair.state)
            pair.remember(pair.session.restore(snapshot))
            pair.expect(copy, state)
        else:
            snapshot, copy, state = dice.choice([*pair.snapshots, (None, pair.folder, pair.state)])
            pairs.append(_Pair(pair.session.fork(f"{session.id}-{number}", snapshot), folder / str(number)))
            pairs[-1].expect(copy, state)
            if len(pairs) > MAX_SESSIONS:
                pairs.pop(0).session.delete()
    for pair in pairs:
        assert pair.session.snapshots() == [snapshot for snapshot, _, _ in pair.snapshots]
        pair.expect(pair.folder, pair.state)
    assert len(counts) == 4, counts


def _draw_edits(dice, count):
    paths = (b"/".join(dice.choices(_NAMES, k=dice.choice([1, 2, 2, 3]))) for _ in range(count))
    return [(dice.choice(_ACTIONS), path, dice.getrandbits(32)) for path in paths]


def _copy(source, destination):
    shutil.rmtree(destination, ignore_errors=True)
    subprocess.run(["cp", "-a", source, destination], check=True)


def _compare(old, new):
    def list_only_in(one, other):
        parents = {path.rpartition(b"/")[0] for path in one}
        return one.keys() - other.keys() - parents

    modified = [path for path in old.keys() & new.keys() if old[path][:2] != new[path][:2]]
    changes = {"added": list_only_in(new, old), "modified": modified, "deleted": list_only_in(old, new)}
    return {
        kind: sorted(it.decode(errors="surrogateescape") for it in paths) for kind, paths in changes.items()
    }
