"""A Redis on loopback without persistence, one worker and a client, which end with an `ExitStack`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from hermes_tasks import BrokerUnavailableError, Client, UnknownProfileError
from hermes_tasks.embedded.stack import find_server


class Fleet:
    def __init__(self, stack, profiles=None, env=None):
        """Start the services. The guard and the audit are on, as they are by default."""
        self._stack = stack
        self._env = os.environ | (env or {})
        self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        self.redis = start(stack, find_server(), *options)
        self.server = f"redis://127.0.0.1:{port}"
        self.client = stack.enter_context(Client(f"{self.server}/0"))
        first = once_up(lambda: self.client.session("first"))
        (folder / "config.yaml").write_text(json.dumps({"profiles": {"default": {}, **(profiles or {})}}))
        files = ["--config", folder / "config.yaml", "--state-dir", folder / "state"]
        self.worker = self.start_service("worker", *files)
        once_up(first.definitions)

    def session(self, **options):
        session = self.client.session(uuid.uuid4().hex, **options)
        self._stack.callback(session.close)
        return session

    def start_service(self, *argv):
        command = [sys.executable, "-m", "hermes_tasks", *argv, "--broker", f"{self.server}/0"]
        return start(self._stack, *command, env=self._env)


def start(stack, *argv, **options):
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


def once_up(attempt):
    deadline = time.monotonic() + 30
    while True:
        try:
            return attempt()
        except (BrokerUnavailableError, UnknownProfileError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
