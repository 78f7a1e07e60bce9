"""Guests that a test drives itself, which is much cheaper than through a worker."""

import secrets
from functools import partial

from hermes_tasks.backends.base import BackendContext, Spec
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.replies import JobResult
from hermes_tasks.environments.shells import export_shells, import_shells
from hermes_tasks.model.result import Message
from support.waiting import TIMEOUT

ROOT_KEY = "a" * 32


class Reply(Message, extra="allow"):
    pass


class Guest:
    """A guest of the root session `key`. Each has a new token for that session, as after a reopening."""

    def __init__(self, backend, key, variables):
        self.backend, self.id = backend, secrets.token_hex(16)
        self.root = f"{key}.{secrets.token_hex(8)}"
        self.notices = []
        """Those of the latest request."""
        spec = Spec(self.id, key, "default", print, "secret", variables, linger_seconds=60)
        self._connect(backend.create(spec))

    def attach(self):
        self.connection.close()
        self._connect(self.backend.attach(self.id))

    def ask(self, name, reply=Reply, session=None, env=None, **arguments):
        if env is not None:
            arguments["session_env"] = [env, {}]
        self.notices = []
        session = session or self.root
        return self.connection.request(name, arguments, reply, CancelScope(), session, self.notices)

    def run(self, command, **options):
        options |= {"command": command, "pty": False, "workdir": None, "live_bytes": 0, "keep_bytes": 10_000}
        return self.ask("command", JobResult, **options).stdout.head.read().decode().strip()

    def export(self):
        return export_shells(self.connection, CancelScope())

    def load(self, shells, **options):
        link_folders = partial(self.backend.link_folders, self.id)
        return import_shells(self.connection, shells, CancelScope(), link_folders=link_folders, **options)

    def _connect(self, stream):
        self.connection = GuestConnection(stream)
        assert self.connection.handshake("secret", 1, TIMEOUT) is None


class Guests:
    """Starts guests, by default in a local sandbox, and destroys them when it is closed."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, key=ROOT_KEY, variables=None, state="state", backend=None, **terminal):
        if backend is None:
            context = BackendContext("hermes", "owner", StateFolder.open(self._folder / state))
            backend = LocalBackend(context, Terminal(**terminal))
        self._started.append(Guest(backend, key, variables or {}))
        return self._started[-1]

    def close(self):
        for guest in self._started:
            guest.connection.close()
            guest.backend.destroy(guest.id)
