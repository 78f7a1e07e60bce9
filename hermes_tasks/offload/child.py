"""The code of a child process: it applies its limits, runs one function, and sends back the outcome."""

import os
import pickle
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from hermes_tasks.common import payload
from hermes_tasks.offload import messages

MIB = 1024 * 1024
OUT_OF_MEMORY, ANSWER_TOO_LARGE = 71, 72
"""The exit codes of a child that reached one of these limits."""
_NICENESS = 5


class ChildLimits(NamedTuple):
    """The limits of one child process."""

    memory_bytes: int = 512 * MIB
    """In addition to what the process has at its start. The arguments count towards it. At most 1 GiB."""
    cpu_seconds: float = 10
    wall_seconds: float = 120
    """Measured from the start of the process, so the wait for a slot does not count."""
    answer_bytes: int = MIB
    """The size of the pickled answer, without its payloads."""
    payload_bytes: int = 128 * MIB
    """The total size of the payloads in the answer."""


def main() -> None:
    # Keep payloads in memory instead of in files, so that the memory limit counts them.
    payload.INLINE_BYTES = payload.MAX_INLINE_PAYLOADS = sys.maxsize
    with open(0, "rb", closefd=False) as source, open(0, "wb", closefd=False) as sink:
        limits: ChildLimits = pickle.load(source)
        _apply_limits(limits)
        try:
            answer = messages.encode(capture_outcome(lambda: messages.decode(source, sys.maxsize)()))
        except (MemoryError, RecursionError):
            os._exit(OUT_OF_MEMORY)
        except Exception:
            answer = messages.encode((RuntimeError, (traceback.format_exc(limit=-20)[-10_000:],), {}))
        pickle_bytes, payload_bytes = (sum(map(len, it)) for it in (answer.parts, answer.payloads))
        if pickle_bytes > limits.answer_bytes or payload_bytes > limits.payload_bytes:
            os._exit(ANSWER_TOO_LARGE)
        sink.writelines(answer.chunks())


def capture_outcome(work: Callable[[], object]) -> tuple[Any, ...]:
    """Call `work`, and return `(value,)`.

    For an exception that this project defines, return its class, its arguments and its attributes instead.
    """
    try:
        return (work(),)
    except Exception as error:
        if not type(error).__module__.startswith("hermes_tasks."):
            raise
        return type(error), error.args, vars(error)


def _apply_limits(limits: ChildLimits) -> None:
    os.nice(_NICENESS)
    # The timers' signals kill the process even in the middle of a C function.
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, limits.wall_seconds)
    # Only Linux enforces this limit.
    with suppress(OSError, ValueError), open("/proc/self/statm", "rb") as sizes:
        max_bytes = int(sizes.read().split()[0]) * resource.getpagesize() + limits.memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
