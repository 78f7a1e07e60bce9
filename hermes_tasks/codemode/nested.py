"""A program's own tool calls. They run in the program's worker, through the same gate as any other call."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from hermes_tasks.environments.invocation import Invocation
from hermes_tasks.model.cancellation import Cancellation
from hermes_tasks.model.result import Receipt, Result
from hermes_tasks.model.text import shorten

MAX_CONCURRENT_CALLS = 64
CALL_LIMIT = "call_limit"
_SUMMARY_KEYS = ("command", "pattern", "path")
_MOST_TO_SUMMARISE = 100_000


class NestedCalls:
    """On leaving it, calls that are still going are stopped, and the parent gets its receipts."""

    def __init__(self, parent: Invocation, program: Cancellation, most: int) -> None:
        self.count = 0
        self._parent = parent
        self._program = program
        self._most = most
        self._receipts: dict[int, Receipt] = {}
        self._threads = ThreadPoolExecutor(MAX_CONCURRENT_CALLS, "nested-call")

    def __enter__(self) -> "NestedCalls":
        return self

    def __exit__(self, *_: object) -> None:
        self._program.cancel("program_ended")
        self._threads.shutdown()
        self._parent.receipts.extend(receipt for _, receipt in sorted(self._receipts.items()))

    def start(self, tool: str, arguments: str, reply: Callable[[Result], None]) -> None:
        if self.count >= self._most:
            self._program.cancel(CALL_LIMIT)
        if self._program.reason:
            return
        self.count += 1
        facts = {"call_id": f"{self._parent.id}.{self.count}", "tool": shorten(tool)}
        self._parent.emit("nested_started", {**facts, "summary": _summary(arguments)})
        self._threads.submit(self._run, self.count, tool, arguments, reply)

    def _run(self, number: int, tool: str, arguments: str, reply: Callable[[Result], None]) -> None:
        call_id, began = f"{self._parent.id}.{number}", time.monotonic()
        with self._program.child() as cancellation:
            call = replace(
                self._parent, id=call_id, cancellation=cancellation, nested=True, notices=[], receipts=[]
            )
            result = self._parent.gate(call, tool, arguments)
        refused = result.error is not None and result.error.code in ("unknown_tool", "invalid_arguments")
        receipt = self._receipts[number] = Receipt(
            id=call_id,
            tool=shorten(tool),
            decision="deny" if refused else "allow",
            status=result.status,
            duration=round(time.monotonic() - began, 6),
        )
        facts = receipt.model_dump(include={"tool", "status", "duration"})
        self._parent.emit("nested_finished", {"call_id": call_id, **facts})
        # A program that is being stopped must not be woken to run its next line.
        if not self._program.reason:
            reply(result)


def _summary(arguments: str) -> str:
    if len(arguments) <= _MOST_TO_SUMMARISE:
        with suppress(ValueError, RecursionError, AttributeError):
            given = json.loads(arguments)
            return shorten(next((str(given[key]) for key in _SUMMARY_KEYS if given.get(key)), ""))
    return ""
