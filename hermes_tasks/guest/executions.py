"""The table of executions: requests that outlive their connection, so that another worker can attach.

An execution's id is `<call id>:<request name>:<count>`. The executions of a top-level call and of its nested
calls are kept together, until a worker has stored the call's result or until no worker has come in time.
"""

from __future__ import annotations

import time
from collections import deque

from .loop import EventLoop, Timer
from .requests import Request, RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Protocol

    class Outlet(Protocol):
        """A request's channel on one connection."""

        @property
        def connection(self) -> object: ...
        def send(self, message: dict[str, Any], is_last: bool) -> None: ...
        def send_packets(self, payload: bytes) -> None: ...
        def close(self) -> None: ...


MAX_REMEMBERED_CALLS = 1000


class Execution:
    """Passes a request's messages to whichever worker is attached. It keeps the deadline and the result."""

    request: Request

    def __init__(self, loop: EventLoop, call: _Call, execution_id: str, outlet: Outlet) -> None:
        self.call_id = execution_id.partition(":")[0]
        self.outlet: Outlet | None = outlet
        self._loop = loop
        self._call = call
        self._final: dict[str, Any] | None = None
        self._stop_reason: str | None = None
        self._deadline: dict[str, Any] | None = None
        self._timer: Timer | None = None

    def send(self, message: dict[str, Any], is_last: bool) -> None:
        if is_last:
            message = {**message, "stop_reason": self._stop_reason}
        if self.outlet is not None:
            self.outlet.send(message, is_last)  # it raises for a message that is too large
        if is_last:
            self._final, self.outlet = message, None
            self.set_deadline(None)
            self._call.on_execution_end(self)

    def send_packets(self, payload: bytes) -> None:
        if self.outlet is not None:
            self.outlet.send_packets(payload)

    def attach(self, outlet: Outlet, offsets: dict[str, int]) -> None:
        """Continue on `outlet`, and send again whatever a worker at `offsets` lacks."""
        self.detach()
        deadline = self._deadline
        if deadline is not None and self._timer is not None:
            deadline = {**deadline, "seconds": max(0.0, self._timer.when - time.monotonic())}
        state = {"deadline": deadline, "stop_reason": self._stop_reason, "has_ended": self._final is not None}
        outlet.send({"kind": "attached", **state}, False)
        final, self.outlet, self.request.is_attached = self._final, outlet, True
        for callback in self.request.on_attach:
            callback(offsets)
        if final is not None:
            self.outlet = None
            outlet.send(final, True)

    def detach(self) -> None:
        outlet, self.outlet, self.request.is_attached = self.outlet, None, False
        if outlet is not None:
            outlet.close()

    def set_deadline(self, deadline: dict[str, Any] | None) -> None:
        """Stop the request after `deadline["seconds"]`, unless the deadline `is_paused`."""
        if self._timer is not None:
            self._timer.cancel()
        self._deadline, self._timer = deadline if self._final is None else None, None
        if self._deadline is not None and not self._deadline["is_paused"]:
            reason = self._deadline["reason"]
            self._timer = self._loop.call_later(self._deadline["seconds"], lambda: self.stop(reason))

    def stop(self, reason: str) -> None:
        """Cancel the request. A worker that attaches later learns the first reason."""
        if not self.request.finished:
            self._stop_reason = self._stop_reason or reason
            self.request.cancel()


class _Call:
    """The executions of one top-level call."""

    def __init__(self, call_id: str) -> None:
        self.id = call_id
        self.started_at = time.monotonic()
        self.executions: dict[str, Execution] = {}
        self.connection: object = None
        """The connection of the worker that is running the call."""
        self.reattach_seconds = 0.0
        self.timer: Timer | None = None

    def assign(self, connection: object) -> None:
        self.connection = connection
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    def on_execution_end(self, ended: Execution) -> None:
        """When a program ends, stop those of its nested calls that no worker is there to stop."""
        if ended.call_id == self.id:
            for execution in list(self.executions.values()):
                if execution.call_id != self.id and execution.outlet is None:
                    execution.stop("program_ended")


class ExecutionTable:
    """Keeps executions by call, and stops those of a call for which no worker comes."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._calls: dict[str, _Call] = {}
        # A worker starts a call of which the guest knows nothing, so a dropped call must leave a trace.
        self._abandoned: set[str] = set()
        self._forgotten: deque[str] = deque(maxlen=MAX_REMEMBERED_CALLS)
        self.on_empty: Callable[[], object] = lambda: None

    @property
    def call_ids(self) -> list[str]:
        return list(self._calls)

    @property
    def longest_seconds(self) -> float:
        """For how long the oldest call has been here, or 0 if there is none."""
        return max((time.monotonic() - it.started_at for it in self._calls.values()), default=0)

    def add(self, description: dict[str, Any], outlet: Outlet) -> Execution:
        """Enter a new execution, and return it."""
        call_id = _get_top_level_id(description["id"])
        call = self._calls.get(call_id) or self._calls.setdefault(call_id, _Call(call_id))
        if description["id"] in call.executions:
            raise RequestError("that execution has been started before")
        call.assign(outlet.connection)
        call.reattach_seconds = description["reattach_seconds"]
        execution = call.executions[description["id"]] = Execution(
            self._loop, call, description["id"], outlet
        )
        execution.set_deadline(description["deadline"])
        return execution

    def take_call(self, call_id: str, connection: object) -> dict[str, Execution]:
        """Note that the worker on `connection` now runs a call, and return the call's executions by id."""
        call = self._calls.get(_get_top_level_id(call_id))
        if call is None:
            return {}
        call.assign(connection)
        return call.executions

    def was_dropped(self, call_id: str) -> bool:
        """Return whether the call has had executions that the table no longer has."""
        call_id = _get_top_level_id(call_id)
        return call_id in self._abandoned or call_id in self._forgotten

    def export_dropped(self) -> tuple[set[str], list[str]]:
        return self._abandoned, list(self._forgotten)

    def restore_dropped(self, abandoned: set[str], forgotten: list[str]) -> None:
        """Remember the calls that the guest's previous code dropped, so that none of them starts again."""
        self._abandoned = abandoned
        self._forgotten.extend(forgotten)

    def forget(self, call_id: str) -> None:
        """Drop the executions of a call whose result is safe, and stop any that still run."""
        call = self._calls.get(_get_top_level_id(call_id))
        if call is not None and call.id == call_id:
            self._forgotten.append(call_id)
            self._drop(call)
        elif call is not None:
            for execution_id, execution in list(call.executions.items()):
                if execution.call_id == call_id:
                    call.executions.pop(execution_id).stop("program_ended")

    def stop_sessions(self, session_refs: list[str]) -> None:
        """Drop the calls of sessions that have been closed, if no worker is running them."""
        for call in list(self._calls.values()):
            is_closed = any(it.request.session_ref in session_refs for it in call.executions.values())
            if is_closed and call.connection is None:
                self._abandon(call)

    def discard_all(self) -> None:
        """Drop every call without a final message, since the guest is about to kill its jobs and exit."""
        for call in list(self._calls.values()):
            for execution in call.executions.values():
                execution.request.finished = True
            self._abandon(call)

    def on_disconnect(self, connection: object) -> None:
        """Give each call of a connection that has ended its time to get another worker."""
        for call in list(self._calls.values()):
            if call.connection is connection:
                for execution in call.executions.values():
                    execution.detach()
                self._wait_for_worker(call)

    def _wait_for_worker(self, call: _Call) -> None:
        call.assign(None)
        if call.reattach_seconds:
            call.timer = self._loop.call_later(call.reattach_seconds, lambda: self._abandon(call))
        else:
            self._abandon(call)

    def _abandon(self, call: _Call) -> None:
        self._abandoned.add(call.id)
        self._drop(call)

    def _drop(self, call: _Call) -> None:
        call.assign(None)
        del self._calls[call.id]
        for execution in list(call.executions.values()):
            execution.stop("requested")
        call.executions.clear()  # they refer to the call, and their replies may be large
        if not self._calls:
            self.on_empty()


def _get_top_level_id(some_id: str) -> str:
    """Return the id of the top-level call to which a call or an execution belongs."""
    return some_id.partition(":")[0].partition(".")[0]
