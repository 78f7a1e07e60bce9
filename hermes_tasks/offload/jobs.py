"""`run_in_child`, which runs one function in a child process with limits on memory and time."""

import io
import logging
import math
import pickle
import select
import signal
import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, Literal, TypeVar, cast

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload import child, inline, messages
from hermes_tasks.offload.child import MIB, ChildLimits
from hermes_tasks.offload.processes import ChildProcess, ForkServer
from hermes_tasks.offload.slots import SlotPool

__all__ = ["MIB", "ChildFailedError", "ChildLimits", "fork_server", "run_in_child"]
T = TypeVar("T")
Cause = Literal["memory", "time", "answer", "start"]
logger = logging.getLogger(__name__)
fork_server = ForkServer()
_SLOT_BYTES = 512 * MIB
_slots = SlotPool(4)
_quick_slots = SlotPool(2)
"""Used for a short attempt while `_slots` is full, so that a cheap job does not wait behind costly jobs."""
_QUICK_CPU_SECONDS = 0.25
_DEFAULT_LIMITS = ChildLimits()
_CAUSES: dict[int, Cause] = {
    -signal.SIGPROF: "time",
    -signal.SIGALRM: "time",
    child.ANSWER_TOO_LARGE: "answer",
}
_REASONS: dict[Cause, str] = {
    "memory": "needs more memory than the worker allows",
    "time": "takes longer than the worker allows",
    "answer": "gives more than the worker can take",
    "start": "could not be done, because the worker is short of processes or disk space",
}


class ChildFailedError(CallFailedError):
    """The child process returned no answer, because it reached a limit or could not be started."""

    def __init__(self, what: str, cause: Cause) -> None:
        code: Any = "tool_failed" if cause == "start" else "limit_exceeded"
        super().__init__(code, f"{what} {_REASONS[cause]}.")
        self.cause = cause


def run_in_child(
    work: "partial[T]",
    cancel_scope: CancelScope,
    what: str,
    limits: ChildLimits = _DEFAULT_LIMITS,
    *,
    is_small: bool = False,
    imports: Sequence[str] = (),
) -> T:
    """Run `work`, a partial of a module-level function, in a child process and return its result.

    The function must have no side effects, because it may be stopped and started again. If it raises an
    exception that this project defines, that exception is raised here.

    `what` starts the message of a `ChildFailedError`, as in "Checking the file". `imports` names modules that
    the function imports lazily, and that are worth loading once for all children.

    `is_small` allows the work to run inline. Set it only if the worst input of this size takes at most about
    30 MB, and at most 50 ms between calls of `inline.checkpoint`.
    """
    if is_small:
        with suppress(inline.NotInlineError):
            return inline.run(work, cancel_scope)
    attempt = partial(_attempt, work, cancel_scope, what, imports)
    count = math.ceil(limits.memory_bytes / _SLOT_BYTES)
    with _slots.hold(count, cancel_scope, wait=False) as is_free:
        if is_free:
            return attempt(limits)
    # Keep the same memory limit, or work that catches `MemoryError` would give a different answer under load.
    with _quick_slots.hold(1, cancel_scope), suppress(ChildFailedError):
        return attempt(limits._replace(cpu_seconds=min(limits.cpu_seconds, _QUICK_CPU_SECONDS)))
    with _slots.hold(count, cancel_scope):
        return attempt(limits)


def _attempt(
    work: "partial[T]", cancel_scope: CancelScope, what: str, imports: Sequence[str], limits: ChildLimits
) -> T:
    try:
        with closing(fork_server.fork(*imports, work.func.__module__, f"{child.__name__}:main")) as process:
            outcome = _exchange(process, work, limits, cancel_scope)
            if outcome is None:
                # Treat a crash as out of memory, since that is how C and Rust libraries react to the limit.
                cause = _CAUSES.get(process.wait()[0], "memory")
                cancel_scope.raise_if_cancelled()
                raise ChildFailedError(what, cause)
    except OSError as error:
        cancel_scope.raise_if_cancelled()
        logger.warning("A child process could not be run: %s", error)
        raise ChildFailedError(what, "start") from None
    if len(outcome) == 1:
        return cast(T, outcome[0])
    # Do not assign the exception to a variable. That would form a cycle with this frame, and keep the call's
    # files open until the next garbage collection.
    raise rebuild_exception(*outcome)


def rebuild_exception(
    kind: type[Exception], arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> Exception:
    exception = kind.__new__(kind, *arguments)
    vars(exception).update(attributes)
    return exception


def _exchange(
    process: ChildProcess, work: object, limits: ChildLimits, cancel_scope: CancelScope
) -> tuple[Any, ...] | None:
    """Send the limits and the work to the child, and return its outcome, or None if it ends without one."""
    stream = _CancellableStream(process.socket, cancel_scope)
    with (
        cancel_scope.on_cancel(lambda _: process.kill()),
        suppress(ConnectionError, EOFError, pickle.UnpicklingError),
    ):
        stream.write(pickle.dumps(limits))
        for chunk in messages.encode(work).chunks():
            stream.write(chunk)
        return cast(tuple[Any, ...], messages.decode(io.BufferedReader(stream)))
    return None


class _CancellableStream(io.RawIOBase):
    """A socket as a file object, whose reads and writes fail at a cancel or at the call's deadline."""

    def __init__(self, connection: socket.socket, cancel_scope: CancelScope) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._cancel_scope = cancel_scope

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._wait(select.POLLIN)
        return self._connection.recv_into(buffer)

    def write(self, data: Any) -> int:
        left = memoryview(data)
        while left:
            self._wait(select.POLLOUT)
            left = left[self._connection.send(left) :]
        return memoryview(data).nbytes

    def _wait(self, event: int) -> None:
        poll = select.poll()
        poll.register(self._connection, event)
        while not self._cancel_scope.reason:
            seconds = self._cancel_scope.remaining()
            if poll.poll(None if seconds is None else min(seconds, 60) * 1000):
                return
        raise ConnectionAbortedError
