"""Runs `hermes-tasks shell` on a real pseudo-terminal, and plays the person at it."""

import os
import re
import select
import subprocess
import termios
import time
import uuid

from support.machine import COMMAND
from support.services import clean_environment
from support.waiting import TIMEOUT

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]|\r")


class PseudoTerminal:
    def __init__(self, fleet, session, *options, size=(30, 100), **env):
        self._ours, self._theirs = os.openpty()
        self.resize(*size)
        self.settings_at_start = self.settings
        self.unread = ""
        env = clean_environment(
            HERMES_TASKS_BROKER_URL=fleet.redis.url, **{"TERM": "xterm", "USER": "me"} | env
        )
        argv = ["setsid", "--ctty", *COMMAND, "shell", "--session", session, *options]
        self.process = subprocess.Popen(
            argv, env=env, stdin=self._theirs, stdout=self._theirs, stderr=self._theirs
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def settings(self):
        return termios.tcgetattr(self._ours)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, pattern):
        """Read until the pattern appears, and return its match. The next call continues after it."""
        deadline = time.monotonic() + TIMEOUT
        while not (found := re.search(pattern, _ESCAPES.sub("", self.unread))):
            assert time.monotonic() < deadline, f"No {pattern!r} in {self.unread[-2000:]!r}"
            self._read(0.1)
        self.unread = found.string[found.end() :]
        return found

    def prompt(self):
        return self.expect(r"\] \S+[$#] ")

    def run(self, command):
        """Type a command at the prompt, and return its output when the next prompt has come."""
        mark = uuid.uuid4().hex[:6]
        self.type(f"echo {mark}''A; {command}; echo {mark}''Z\r")
        output = self.expect(rf"(?s){mark}A\n(.*){mark}Z\n")[1]
        self.prompt()
        return output.rstrip("\n")

    def wait(self):
        """Return the command's exit code, after checking that it has restored the terminal."""
        deadline = time.monotonic() + TIMEOUT
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"It has not ended: {self.unread[-2000:]!r}"
            self._read(0.02)
        while self._read(0):
            pass
        assert self.settings == self.settings_at_start
        return self.process.returncode

    def _read(self, timeout):
        is_ready = select.select([self._ours], [], [], timeout)[0]
        if is_ready:
            self.unread += os.read(self._ours, 65536).decode(errors="replace")
        return is_ready
