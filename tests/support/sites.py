"""Sites. A site is one backend set up for tests: its services, and the settings that a worker needs."""

from contextlib import ExitStack

import pytest
import yaml

from support.machine import COMMAND, need, open_folder


class Site:
    """The local backend, unconfined."""

    pool = {"backends": ["local"]}
    pooled_connections = 0
    """How many connections to the backend's service a worker may keep open between calls."""

    def __init__(self):
        self.terminal = {"backend": "local", "confine": False}
        self.env = {}
        self.stack = ExitStack()

    def __enter__(self):
        with self.stack:
            self.folder = self.stack.enter_context(open_folder())
            self.start()
            started = self.stack.pop_all()
        self.stack = started
        return self

    def __exit__(self, *_):
        self.stack.close()

    def start(self):
        pass

    def command(self, state_folder):
        return COMMAND

    def write_config(self, path, profiles):
        """Write a worker's configuration atomically. Approvals are off unless a profile sets them."""
        placed = {
            name: {"approvals": {"mode": "off"}, **it, "terminal": self.terminal | it.get("terminal", {})}
            for name, it in profiles.items()
        }
        path.with_suffix(".new").write_text(yaml.safe_dump({"profiles": placed}))
        path.with_suffix(".new").replace(path)

    def environments(self, fleet):
        """List the environments that really exist, whatever the records in Redis say."""
        return [path.name for path in fleet.folder.glob("*/guests/*/*")]

    def workspaces(self, fleet):
        return [path.name for path in fleet.folder.glob("*/workspaces/*/*")]

    def clear(self):
        """Remove what a test has left in a service that the next test also uses."""


class Confined(Site):
    pool = "local"

    def start(self):
        need("bwrap")


def on(*names, in_full=()):
    """Return a mark that runs a test, or a module's tests, on these sites. `--every-case` adds `in_full`."""
    others = [pytest.param(it, marks=pytest.mark.every_case) for it in in_full]
    return pytest.mark.parametrize("site", [*names, *others], indirect=True)
