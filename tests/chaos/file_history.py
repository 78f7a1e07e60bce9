"""Records what was written to sessions' files, what was found there later, and the faults in between.

It uses only what a gateway sees and what is in the store, and none of the records in Redis.
"""

import math
import re
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from hermes_tasks.common.timings import TIMINGS

SAVE_SECONDS = 10
"""How long a save may take to be in the store, once it is due."""
AFTEREFFECT_SECONDS = 3
"""For how long after a fault's repair a call may still be affected by it."""
LOSS_NOTICE = re.compile(r"The files are from the save at (.{19}) UTC|before any files had been saved")


@dataclass
class Write:
    """A change to one file. `digest` is None for a deletion, and `worker` is None if it is not known."""

    path: str
    digest: str | None
    began: float
    ended: float = math.inf
    """When it was acknowledged or, if its call's outcome is unknown, when it was first found."""
    worker: str | None = None
    is_saved: bool = False
    """Whether it is known to have been in the store."""


@dataclass
class Fault:
    """`kind` is "crash" if it can lose unsaved files, "outage" for the store's, and otherwise "stop"."""

    kind: str
    worker: str | None
    began: float = field(default_factory=time.time)
    ended: float = math.inf
    deletes_disk: bool = False

    def overlaps(self, start, end):
        return self.began < end and start < self.ended + AFTEREFFECT_SECONDS


@dataclass
class Look:
    """What a call found, compared with the previous call that listed the session's files."""

    session: "SessionFiles"
    since: float
    time: float
    lost: list[Write]
    missing_since: float | None
    """The earliest time that a notice of loss has given meanwhile."""
    last_digests: dict[str, set]
    """For each path with a lost write, what the copy that was left behind may have there."""


class SessionFiles:
    """The writes that make up one session's files, from its start or its fork until its deletion."""

    def __init__(self, history, name, root, files):
        self.name, self.root = name, root
        self.snapshots = {}
        """The files in each named snapshot, by its id."""
        self.is_deleted = False
        self._history = history
        self._writes = defaultdict(list)
        self._looked_at, self._noticed = time.time(), []
        for path, digest in files.items():
            self._writes[path].append(Write(path, digest, 0, 0, is_saved=True))

    def __repr__(self):
        return f"{self.name} ({self.root})"

    @property
    def files(self):
        """The digest of each file, as of the last call. That call must have listed the files."""
        return {path: it[-1].digest for path, it in self._writes.items() if it and it[-1].digest}

    def add(self, changes, began, *, is_acknowledged, worker=None):
        for path, digest in changes.items():
            ended = time.time() if is_acknowledged else math.inf
            self._writes[path].append(Write(path, digest, began, ended, worker))

    def read_notices(self, notices):
        for match in LOSS_NOTICE.finditer(" ".join(notices)):
            self._noticed.append(datetime.fromisoformat(f"{match[1]}Z").timestamp() if match[1] else 0)

    def mark_saved(self, files):
        """Record that the store's head has these files."""
        for path, digest in files.items():
            # A restore repeats an earlier write, and the store may have only that one.
            if first := next((it for it in self._writes.get(path, []) if it.digest == digest), None):
                first.is_saved = True

    def compare(self, found, began):
        """Record what a call that `began` then has found. The writes that are missing may never come back."""
        now, lost, last_digests = time.time(), [], {}
        for path in {*found, *self._writes}:
            writes = self._writes[path]
            digests = [None, *(it.digest for it in writes)]
            if found.get(path) not in digests:
                self._history.report(f"{self}: {path} was never written so, or had been lost or deleted.")
                writes.append(Write(path, found[path], began, now))
                continue
            count = len(digests) - 1 - digests[::-1].index(found.get(path))
            missing, writes[count:] = writes[count:], []
            if certain := [it for it in missing if it.ended < math.inf or it.is_saved]:
                lost += certain
                last_digests[path] = {it.digest for it in missing if it.began >= certain[-1].began}
            if writes:
                writes[-1].ended = min(writes[-1].ended, now)
        if lost or self._noticed:
            missing_since = min(self._noticed, default=None)
            self._history.looks.append(Look(self, self._looked_at, now, lost, missing_since, last_digests))
        self._looked_at, self._noticed = began, []


class FileHistory:
    def __init__(self):
        self.sessions, self.faults, self.looks = [], [], []
        self.counts = Counter()
        self._failures, self._problems = [], []

    def add_session(self, name, root, files):
        self.sessions.append(session := SessionFiles(self, name, root, files))
        return session

    @contextmanager
    def fault(self, kind, worker=None, **options):
        self.faults.append(fault := Fault(kind, worker, **options))
        yield fault
        fault.ended = time.time()

    def add_failure(self, session, began, result):
        self._failures.append((session, began, time.time(), result))

    def report(self, problem):
        self._problems.append(f"{time.strftime('%T')} {problem}")

    def count_losses(self):
        lost = [it.lost for it in self.looks]
        return {"lost writes": sum(map(len, lost)), "notices of loss": len(lost), "needless": lost.count([])}

    def list_recoverable(self):
        """Return (session, path, digests) for each lost file that a snapshot must get from a stale copy."""
        gone = [it for it in self.faults if it.deletes_disk]
        return [
            (look.session, write.path, look.last_digests[write.path])
            for look in list(self.looks)
            for write in {it.path: it for it in look.lost}.values()
            if not (look.session.is_deleted or None in look.last_digests[write.path])
            and not any(it.ended > write.began and write.worker in (None, it.worker) for it in gone)
        ]

    def check(self):
        problems = list(self._problems)
        for look in self.looks:
            at = time.strftime("%T", time.localtime(look.time))
            problems += [f"{at} {look.session}: {it}" for it in self._judge(look)]
        for session, began, ended, result in self._failures:
            if not self._is_excused(result, began, ended):
                at = time.strftime("%T", time.localtime(ended))
                problems.append(f"{at} {session}: A call failed with no fault to explain it: {result.error}")
        assert not problems, "\n".join([f"{len(problems)} problems:", *problems[:20]])

    def _list_faults(self, kinds, start, end):
        return [it for it in self.faults if it.kind in kinds and it.overlaps(start, end)]

    def _is_excused(self, result, began, ended):
        if result.error.code == "workspace_unreachable":
            # With a grace period of seconds, a snapshot can be slower than a collection.
            return "may have been collected" in result.error.message or (
                "The object" not in result.error.message and self._list_faults(["outage"], began, ended)
            )
        return result.status == "lost" and self._list_faults(["crash"], began, ended)

    def _judge(self, look):
        crashes = self._list_faults(["crash"], look.since, look.time)
        if not (look.lost or crashes):
            yield "It was told of a loss, though no worker had crashed."
        for write in look.lost:
            own = [it for it in crashes if write.worker in (None, it.worker)]
            if write.is_saved:
                yield f"A write that was saved is lost: {write}"
            elif look.missing_since is None:
                yield f"A write is lost, with no notice: {write}"
            elif look.missing_since > write.ended:
                yield f"A write is lost, though it came before the time in the notice: {write}"
            elif not own:
                yield f"A write is lost, though its worker had not crashed: {write}"
            elif all(self._was_due(write, it) for it in own):
                yield f"A write is lost, though it was due to be saved: {write}"

    def _was_due(self, write, crash):
        """Return whether a worker and the store had both been up for long enough before this crash."""
        calm_since = write.ended
        for fault in sorted(self.faults, key=lambda it: it.began):
            if fault.began <= crash.began and fault.worker in (None, crash.worker):
                if fault.began - calm_since > TIMINGS.save_interval + SAVE_SECONDS:
                    return True
                calm_since = max(calm_since, fault.ended)
        return False
