"""What the tests need of this machine, and what they have left on it."""

import os
import shutil
import socket
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI must run every test.")
    pytest.skip(f"{what} is missing.")


def need(program):
    return shutil.which(program) or missing(program)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendants():
    """The test process adopts orphans, so nothing that it started can leave this set while it lives."""
    return {process for process in psutil.Process().children(recursive=True) if is_alive(process)}


class Sleeper:
    """A long sleep that can be told from every other, wherever it runs on this machine."""

    def __init__(self):
        self.seconds = f"300.{uuid.uuid4().int % 10**12}"

    def __str__(self):
        return f"sleep {self.seconds}"

    def count(self):
        found = psutil.process_iter(["cmdline"])
        return sum(process.info["cmdline"] == ["sleep", self.seconds] for process in found)
