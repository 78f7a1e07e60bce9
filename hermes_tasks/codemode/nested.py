"""Runs the tool calls that a program makes. They stay in the program's worker, and pass through the gate."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Encoded, json_chunks
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.suspension import Suspension
from hermes_tasks.model.result import Result
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.toolsets.names import ENVIRONMENT_TOOLS
from hermes_tasks.toolsets.scope import MadeBy

MAX_CONCURRENT_CALLS = 64
MAX_SUSPENDED_CALLS = 192
CALL_LIMIT = "call_limit"
OWN_READS, SHARED_READS = 2, 16
"""How many reads and searches each program may always run at once, and how many more all programs share."""
_READS = ("read_file", "search_files")
_SMALL_CHARS = 16 * 1024
_shared_reads = threading.Semaphore(SHARED_READS)
_submit_lock = threading.Lock()
"""Lets only one program at a time submit to its thread pool.

All `ThreadPoolExecutor`s share one lock, which is held while a thread starts. The worker's consumer needs
that lock for every call, and must not queue behind all the programs.
"""


class NestedCalls:
    """Runs one program's tool calls on a thread pool, within its limits on total and concurrent calls.

    A call that is suspended, for example while it waits for approval, frees its slot for another. Leaving the
    `with` block cancels the calls that are still running.
    """

    def __init__(
        self,
        parent: ToolContext,
        program: CancelScope,
        made_by: MadeBy,
        max_calls: int,
        max_concurrent: int = MAX_CONCURRENT_CALLS,
    ) -> None:
        self.count = 0
        self.held_bytes = 0
        """The total size of the arguments of the calls that have no result yet."""
        self._parent = replace(parent, made_by=made_by)
        self._program = program
        self._max_calls = max_calls
        self._free_slots = max_concurrent
        self._queued: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._own_reads = threading.Semaphore(OWN_READS)
        self._threads = ThreadPoolExecutor(max_concurrent + MAX_SUSPENDED_CALLS, "nested-call")

    def __enter__(self) -> "NestedCalls":
        return self

    def __exit__(self, *_: object) -> None:
        self._program.cancel("program_ended")
        with self._lock:
            unstarted, self._queued = self._queued, deque()
        for run in unstarted:  # the gate ends each as cancelled, so that it still gets a receipt
            run()
        self._threads.shutdown()

    def start(self, tool: str, arguments: Payload, reply: Callable[[Result], None], number: int = 0) -> None:
        """Queue a call, whose result goes to `reply`. A call past the limit cancels the program instead.

        By default it gets the next number.
        """
        number, parent = number or self.count + 1, self._parent
        if number > self._max_calls:
            self._program.cancel(CALL_LIMIT)
        # Even if the program has ended, a call that an earlier worker has begun needs its receipt.
        is_inherited = number <= self._max_calls and parent.nested_calls.may_have_started(
            f"{parent.id}.{number}"
        )
        if self._program.reason and not is_inherited:
            return
        if parent.nested_calls.begin(number, runs_in_worker=tool not in ENVIRONMENT_TOOLS):
            self.count = max(self.count, number)
            self._add_held_bytes(arguments.size)
            self._queued.append(partial(self._run, number, tool, arguments, reply))
            self._release_slots(0)

    def _add_held_bytes(self, size: int) -> None:
        with self._lock:
            self.held_bytes += size

    def _release_slots(self, count: int) -> None:
        """Add `count` free slots, which may be zero or negative, and start as many queued calls as fit."""
        with self._lock:
            self._free_slots += count
            while self._queued and self._free_slots > 0:
                self._free_slots -= 1
                with _submit_lock:
                    self._threads.submit(self._queued.popleft())

    def _on_suspend(self, is_suspended: bool) -> None:
        self._release_slots(1 if is_suspended else -1)

    def _run(self, number: int, tool: str, arguments: Payload, reply: Callable[[Result], None]) -> None:
        parent, call_id = self._parent, f"{self._parent.id}.{number}"
        try:
            with (
                self._read_slot(tool),
                self._program.child() as own_scope,
                parent.executions.defer_cancellation(call_id, own_scope) as cancel_scope,
            ):
                parent.nested_calls.watch(number, cancel_scope)
                suspension = Suspension(self._on_suspend, parent.suspension)
                context = replace(
                    parent, id=call_id, cancel_scope=cancel_scope, suspension=suspension, notices=[]
                )
                result = _spill_large_result(parent.gate(context, tool, arguments))
            self._add_held_bytes(-arguments.size)
            # A reply would let a program that is being stopped run its next line.
            if not self._program.reason:
                reply(result)
        finally:
            # The guest itself drops those of a Python program, when it has the reply.
            parent.executions.end_nested(call_id, forget=parent.made_by != "python")
            parent.nested_calls.end(number)
            self._release_slots(1)

    @contextmanager
    def _read_slot(self, tool: str) -> Iterator[None]:
        """Limit concurrent reads and searches.

        They finish quickly, so their results would pile up in memory.
        """
        if tool not in _READS:
            yield
        elif _shared_reads.acquire(blocking=False):
            try:
                yield
            finally:
                _shared_reads.release()
        else:
            with self._own_reads:
                yield


def _spill_large_result(result: Result) -> Result:
    """Move a large result into a file as JSON, because a program may be slow to read its results."""
    if result.error or isinstance(result.value, Encoded) or len(str(result.value)) <= _SMALL_CHARS:
        return result
    return result.model_copy(update={"value": Encoded(Payload(json_chunks(result.value)))})


def to_program_value(result: Result) -> Any:
    """Return the value that a program receives for a result, with any notices added to it."""
    if result.notices and isinstance(result.value, dict):
        return {**result.value, "notices": result.notices}
    if result.notices and isinstance(result.value, Encoded) and result.value.is_object:
        return result.value.with_keys(notices=result.notices)
    return result.value
