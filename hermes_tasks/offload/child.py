"""What a child process does: it takes its limits and one function, and sends back how that ended."""

import os
import pickle
import resource
import signal
import traceback
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

MIB = 1024 * 1024
OUT_OF_MEMORY, ANSWER_TOO_LARGE = 71, 72
"""Exit codes."""
_NICENESS = 5


class Limits(NamedTuple):
    memory_bytes: int = 512 * MIB
    """On top of what the process has when it starts. Its arguments count. At most 1 GiB."""
    cpu_seconds: float = 10
    wall_seconds: float = 120
    """From the start of the process. The wait for a slot does not count."""
    answer_bytes: int = MIB
    """Of the pickled answer."""


def main() -> None:
    with open(0, "rb", closefd=False) as source, open(0, "wb", closefd=False) as sink:
        limits: Limits = pickle.load(source)
        _apply(limits)
        try:
            answer = pickle.dumps(_outcome(source), pickle.HIGHEST_PROTOCOL)
        except (MemoryError, RecursionError):
            os._exit(OUT_OF_MEMORY)
        except Exception:
            answer = pickle.dumps((RuntimeError, (traceback.format_exc(limit=-20)[-10_000:],), {}))
        if len(answer) > limits.answer_bytes:
            os._exit(ANSWER_TOO_LARGE)
        sink.write(answer)


def _outcome(source: BinaryIO) -> tuple[Any, ...]:
    """Returns the value alone, or the class, arguments and attributes of one of this package's exceptions."""
    try:
        return (pickle.load(source)(),)
    except Exception as error:
        if not type(error).__module__.startswith("hermes_tasks."):
            raise
        return type(error), error.args, vars(error)


def _apply(limits: Limits) -> None:
    os.nice(_NICENESS)
    # These signals kill it, even in the middle of a C function.
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, limits.wall_seconds)
    with suppress(OSError, ValueError), open("/proc/self/statm", "rb") as sizes:  # only Linux enforces it
        most = int(sizes.read().split()[0]) * resource.getpagesize() + limits.memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
