"""Real guests and `TreeTransfers`, with no Redis and no worker, and a plain description of a folder."""

import hashlib
import os
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from hermes_tasks.backends.base import BackendContext, Spec
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.replies import JobResult
from hermes_tasks.environments.trees import TreeTransfers
from hermes_tasks.offload.jobs import fork_server
from hermes_tasks.snapshots.health import WorkerStore
from support.machine import ENVIRONMENT_ID
from support.waiting import TIMEOUT

as_root = pytest.mark.skipif(os.getuid() != 0, reason="the test itself must do what the guest cannot")


class Transfers(TreeTransfers):
    """What one worker has. `written` lists the bytes that each save has stored."""

    def __init__(self, folder, state="state"):
        self.state = StateFolder.open(folder / state)
        self.store = folder / "store"
        self.worker_store = WorkerStore(str(self.store), self.state, "hermes")
        self.worker_store.probe()
        self.written = []
        fork_server.start()  # it outlives the test
        super().__init__(self.worker_store, lambda _, size: self.written.append(size))

    def packs(self):
        return sorted((self.store / "hermes" / "packs").glob("*"))


class Copy:
    """A guest and its workspace, which is at `path`."""

    def __init__(self, transfers, backend, spec):
        self.transfers, self.backend, self.spec = transfers, backend, spec
        self.path = Path(backend.terminal.cwd or backend.own_workspace(spec))
        self.connection = GuestConnection(backend.create(spec))
        self.connection.handshake("secret", 1, TIMEOUT)

    def reconnect(self):
        self.connection = GuestConnection(self.backend.attach(self.spec.id))
        self.connection.handshake("secret", 1, TIMEOUT)

    def options(self, **options):
        return {"workspace": self.path.name, "place": "here", "cancel_scope": CancelScope(), **options}

    def save(self, part="workspace", **options):
        options = self.options(**{"profile": "default", "parent": None, **options})
        return self.transfers.save(self.connection, part, **options)

    def restore(self, tree, current=None, part="workspace", **options):
        return self.transfers.restore(self.connection, part, tree, current=current, **self.options(**options))

    def changes(self, tree, **options):
        return self.transfers.changes(self.connection, tree, **self.options(**options))

    def ask(self, name, reply, **arguments):
        return self.connection.request(name, arguments, reply, CancelScope())

    def sh(self, command):
        options = {"pty": False, "workdir": None, "live_bytes": 0, "keep_bytes": 1000}
        result = self.ask("command", JobResult, command=f"(set -e; {command})", **options)
        assert result.exit_code == 0, result


@contextmanager
def open_copies(transfers):
    """Yield a function that starts a guest, which is in a sandbox unless the settings say otherwise."""
    copies = []

    def open_copy(name, **settings):
        terminal = Terminal(**{"confine": True, **settings})
        backend = LocalBackend(BackendContext("hermes", "owner", transfers.state), terminal)
        spec = Spec(
            f"{ENVIRONMENT_ID}-{len(copies)}", name, "default", print, "secret", {}, linger_seconds=60
        )
        copies.append(Copy(transfers, backend, spec))
        return copies[-1]

    try:
        yield open_copy
    finally:
        for copy in copies:
            copy.backend.destroy(copy.spec.id)


def describe(folder, *, identities=False):
    """Return all that a tree keeps of a folder, by path. With `identities`, also the inodes of its files."""
    found, first_links, folders = {}, {}, [os.fsencode(folder)]
    for parent in folders:
        for name in sorted(os.listdir(parent)):
            status = os.lstat(path := os.path.join(parent, name))
            relative, content = path[len(folders[0]) + 1 :], None
            if stat.S_ISDIR(status.st_mode):
                folders.append(path)
            elif stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    digest = hashlib.file_digest(file, "sha1").hexdigest()
                content = digest, first_links.setdefault(status.st_ino, relative)
            identity = status.st_ino if identities else None
            found[relative] = (stat.filemode(status.st_mode), status.st_mtime_ns, content, identity)
    return found
