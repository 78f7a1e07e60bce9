"""Functions to run in child processes. Each ends by itself, even if the limit under test fails."""

import os
import time
from pathlib import Path

from hermes_tasks.common.payload import Payload
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.inline import checkpoint

kept = []


def pid():
    return os.getpid()


def surroundings(keepsake):
    kept.append(keepsake)
    return kept, dict(os.environ), len(os.listdir("/dev/fd"))


def reverse(payload):
    return {"reversed": Payload(payload.read()[::-1])}


def allocate(size):
    return len(b"x" * size)


def answer(size, kind=bytes):
    return kind(b"x" * size)


def spin(seconds, check=checkpoint):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        check()
    return os.getpid()


def spin_in_c():
    return sum(range(2 * 10**9))


def wait_for(gate):
    """Create a file named for this process beside `gate`, then use CPU time until `gate` exists."""
    Path(f"{gate}-{os.getpid()}").touch()
    end = time.monotonic() + 60
    while not gate.exists() and time.monotonic() < end:
        spin(0.002)
        time.sleep(0.01)


def sleep(seconds):
    time.sleep(seconds)


def crash():
    os.abort()


def refuse(_data=None):
    raise CallFailedError("blocked", "No.", value={"a": 1}, limit="x")


def fail():
    raise KeyError("a bug")
