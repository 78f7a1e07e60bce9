"""Threads that act as gateways. They change their sessions' files, and take, restore and fork snapshots."""

import hashlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from chaos.file_history import SessionFiles
from hermes_tasks import Session, SnapshotError

RESULT_TIMEOUT = 120
WORKSPACE_PATHS = ["a", "b", "c", "d/e", "d/f"]
HOME_PATHS = ["~/g", "~/h"]
SESSIONS_PER_THREAD = 2


@dataclass
class Subject:
    """An open session, with the record of its files. Only a sandbox has a home folder of its own."""

    session: Session
    profile: str
    record: SessionFiles

    @property
    def paths(self):
        return WORKSPACE_PATHS + (HOME_PATHS if self.profile == "sandbox" else [])


class Writers:
    """Each thread has sessions of its own, and makes one call at a time. Each command first lists the files.

    Outside a sandbox, a command also appends its token to `ledger`.
    """

    def __init__(self, client, history, ledger):
        self.subjects = {}
        """By name."""
        self.last_worker = None
        self._client, self._history, self._ledger = client, history, ledger
        self._numbers = itertools.count()
        self._is_paused, self._is_done, self._busy = False, False, 0
        self._changed = threading.Condition()

    def run(self, seed, profile):
        rng = random.Random(seed)
        own = [self._open(f"session-{next(self._numbers)}", profile)]
        actions = {
            self._change: 70,
            self._snapshot: 6,
            self._restore: 4,
            self._fork: 3,
            self._close: 4,
            self._delete: 1,
        }
        while self._begin_action():
            try:
                (action,) = rng.choices(list(actions), list(actions.values()))
                action(own, rng.choice(own), rng)
            finally:
                self._end_action()
            # These are shorter than the delay of a save, longer, and longer than an environment's lifetime.
            (pause,) = rng.choices([0.05, 0.3, 1.5, 8], [40, 50, 8, 2])
            with self._changed:
                self._changed.wait_for(lambda: self._is_done, pause * rng.uniform(0.5, 1))

    def stop(self):
        with self._changed:
            self._is_done = True
            self._changed.notify_all()

    @contextmanager
    def paused(self):
        """Keep the threads from making calls. Each session's files have then just been listed."""
        with self._changed:
            self._is_paused = True
            self._changed.wait_for(lambda: not self._busy)
        try:
            self.look_at_all()
            yield
        finally:
            with self._changed:
                self._is_paused = False
                self._changed.notify_all()

    def look_at_all(self):
        def look(subject):
            # One call may have been on its way to a worker that has gone.
            assert any(self._call(subject) is not None for _ in range(3)), f"{subject.record} is stuck."

        with ThreadPoolExecutor(len(self.subjects)) as threads:
            list(threads.map(look, self.subjects.values()))

    def _begin_action(self):
        with self._changed:
            self._changed.wait_for(lambda: self._is_done or not self._is_paused)
            self._busy += not self._is_done
            return not self._is_done

    def _end_action(self):
        with self._changed:
            self._busy -= 1
            self._changed.notify_all()

    def _open(self, name, profile, files=None):
        session = self._client.session(name, profile=profile)
        record = self._history.add_session(name, session._core.record.key, files or {})
        self.subjects[name] = subject = Subject(session, profile, record)
        return subject

    def _call(self, subject, command="", changes=None):
        """List the files and then run a command. Return the files as they were, or None if the call fails."""
        token, began = f"call-{next(self._numbers)}", time.time()
        lines = [f'md5sum {" ".join(subject.paths)} 2> /dev/null | sed "s|$HOME/|~/|"', command]
        if subject.profile != "sandbox":
            lines.insert(0, f"echo {token} >> {self._ledger}")
        result = subject.session.submit("terminal", {"command": "\n".join(lines)}).result(RESULT_TIMEOUT)
        subject.record.read_notices(result.notices)
        self._history.counts[" ".join(filter(None, [result.status, result.error and result.error.code]))] += 1
        if result.error:
            self._history.add_failure(subject.record, began, result)
            if result.error.details.get("started") is not False:
                subject.record.add(changes or {}, began, is_acknowledged=False)
            return None
        assert result.value["exit_code"] == 0, result
        found = {path: digest for digest, path in map(str.split, result.value["output"].splitlines())}
        subject.record.compare(found, began)
        subject.record.add(changes or {}, began, is_acknowledged=True, worker=result.worker)
        self.last_worker = result.worker
        return found

    def _attempt(self, subject, method, *arguments):
        """Call one of the session's methods for snapshots. Return None if that fails."""
        began = time.time()
        try:
            value = getattr(subject.session, method)(*arguments)
        except SnapshotError as error:
            self._history.add_failure(subject.record, began, error.result)
            return None
        self._history.counts[method] += 1
        return value

    def _capture(self, subject, method, name):
        """Take a snapshot or make a fork. Also return its files, unless some were lost around that time."""
        before = self._call(subject)
        made = self._attempt(subject, method, name)
        return made, before if before == self._call(subject) else None

    def _change(self, own, subject, rng):
        path, choice = rng.choice(subject.paths), rng.random()
        if choice < 0.04:
            command, changes = "rm -rf a b c d .part", dict.fromkeys(WORKSPACE_PATHS)
        elif choice < 0.2:
            command, changes = f"rm -f {path}", {path: None}
        else:
            # The largest has several chunks, and is saved by a child process.
            token, (count,) = f"text-{next(self._numbers)}", rng.choices([1, 2000, 90_000], [30, 30, 1])
            part = "~/.part" if path in HOME_PATHS else ".part"  # a save may catch a file half written
            command = f"seq -f '{token} %g' {count} > {part} && mkdir -p d && mv {part} {path}"
            changes = {path: digest("".join(f"{token} {it + 1}\n" for it in range(count)).encode())}
        self._call(subject, command + rng.choices(["", "; sleep 1"], [20, 1])[0], changes)

    def _snapshot(self, own, subject, rng):
        snapshot, files = self._capture(subject, "snapshot", f"snapshot-{next(self._numbers)}")
        if snapshot and files is not None:
            subject.record.snapshots[snapshot.id] = files

    def _restore(self, own, subject, rng):
        if subject.record.snapshots:
            snapshot_id, files = rng.choice(list(subject.record.snapshots.items()))
            began, undo = time.time(), self._attempt(subject, "restore", snapshot_id)
            changes = dict.fromkeys(subject.paths) | files
            subject.record.add(changes, began, is_acknowledged=undo is not None)

    def _fork(self, own, subject, rng):
        name = f"fork-{next(self._numbers)}"
        if subject.record.snapshots and rng.random() < 0.5:
            snapshot_id, files = rng.choice(list(subject.record.snapshots.items()))
            fork = self._attempt(subject, "fork", name, snapshot_id)
        else:
            fork, files = self._capture(subject, "fork", name)
        own.append(self._open(name, subject.profile, files))
        if fork is None or files is None:
            self._remove(own, own[-1])
        elif len(own) > SESSIONS_PER_THREAD:
            self._remove(own, own[0])  # which may be the fork's source

    def _close(self, own, subject, rng):
        subject.session.close()
        subject.session = self._client.session(subject.record.name, profile=subject.profile)

    def _delete(self, own, subject, rng):
        """Delete a session, and start another with its id."""
        self._remove(own, subject)
        own.append(self._open(subject.record.name, subject.profile))

    def _remove(self, own, subject):
        subject.record.is_deleted = True
        own.remove(self.subjects.pop(subject.record.name))
        subject.session.delete()
        self._history.counts["delete"] += 1


def digest(data):
    return hashlib.md5(data).hexdigest()
