"""A site is a backend as the tests have it: its services, and what a worker needs in order to use them."""

from contextlib import ExitStack

import pytest
import yaml

from support.machine import COMMAND, need, open_folder


class Site:
    """The local backend, unconfined."""

    pool = {"backends": ["local"]}
    pooled_connections = 0
    """How many a worker may keep open to its service between calls."""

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
        """In one step, as a careful operator would. Nothing is asked about, unless a profile says so."""
        placed = {
            name: {"approvals": {"mode": "off"}, **it, "terminal": self.terminal | it.get("terminal", {})}
            for name, it in profiles.items()
        }
        path.with_suffix(".new").write_text(yaml.safe_dump({"profiles": placed}))
        path.with_suffix(".new").replace(path)

    def environments(self, fleet):
        """What is really there, whatever the records say. Likewise the next."""
        return [path.name for path in fleet.folder.glob("*/guests/*/*")]

    def workspaces(self, fleet):
        return [path.name for path in fleet.folder.glob("*/workspaces/*/*")]

    def clear(self):
        """Removes what a test has left in a service that the next one uses too."""


class Confined(Site):
    pool = "local"

    def start(self):
        need("bwrap")


def on(*names):
    """Runs a test, or a module's tests, on each of these sites."""
    return pytest.mark.parametrize("site", names, indirect=True)
