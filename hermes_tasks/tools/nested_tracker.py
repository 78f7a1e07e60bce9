"""Tracks which of a program's calls have started, so that none starts again after a change of worker."""

import math
import threading
import time
from collections.abc import Iterable

from hermes_tasks.common.cancellation import CancelScope


def get_number(nested_id: str) -> int:
    """Return the number with which a nested call's id ends."""
    return int(nested_id.rpartition(".")[2])


class NestedCallTracker:
    """The state of one top-level call's nested calls, which the guest numbers as it sends them.

    A nested call that runs in the guest can be recovered from there. One that runs in the worker, such as an
    MCP tool, cannot. So a program is handed over at a moment when it has no such call.
    """

    def __init__(self, last_started: int | None = 0, unstarted_ids: Iterable[str] = ()) -> None:
        """The arguments describe what earlier workers have done with the call."""
        self.last_started = last_started
        """No call with a higher number has started. It is None if that is not known yet."""
        self._last_inherited = last_started or 0
        self._unstarted_ids = frozenset(unstarted_ids)
        self._in_worker: dict[int, CancelScope | None] = {}
        self._busy_since = math.inf
        self._is_freezing = self._is_frozen = False
        self._lock = threading.Lock()

    def note_audited(self, call_ids: Iterable[str]) -> None:
        """Note the calls that earlier workers have audited. Unlike the guest's count, they are trusted."""
        self._last_inherited = max([self._last_inherited, *(get_number(it) for it in call_ids if "." in it)])

    def inherit(self, last_sent: int) -> None:
        """Note the number of the last call that the guest has sent to an earlier worker."""
        with self._lock:
            if self.last_started is None:
                self.last_started = self._last_inherited = max(self._last_inherited, last_sent)

    def may_have_started(self, call_id: str) -> bool:
        """Return whether an earlier worker may have started this nested call."""
        return get_number(call_id) <= self._last_inherited and call_id not in self._unstarted_ids

    def begin(self, number: int, *, runs_in_worker: bool) -> bool:
        """Count a call as started. Return False instead if it must be left to the next worker."""
        with self._lock:
            if self._is_frozen or (self._is_freezing and self._try_to_freeze()):
                return False
            self.last_started = max(self.last_started or 0, self._last_inherited, number)
            if runs_in_worker:
                if not self._in_worker:
                    self._busy_since = time.monotonic()
                self._in_worker[number] = None
            return True

    def watch(self, number: int, cancel_scope: CancelScope) -> None:
        """Note a call's cancel scope, which shows when the call is only waiting for approval."""
        with self._lock:
            if number in self._in_worker:
                self._in_worker[number] = cancel_scope

    def end(self, number: int) -> None:
        with self._lock:
            self._in_worker.pop(number, None)

    @property
    def busy_since(self) -> float:
        """Since when calls have been running in the worker, as a monotonic time, or else infinity."""
        with self._lock:
            return self._busy_since if self._is_busy() else math.inf

    def freeze(self, *, at_once: bool = False) -> bool:
        """Stop starting calls as soon as none is running in the worker. Return whether that is now."""
        with self._lock:
            self._is_freezing = True
            self._is_frozen = self._is_frozen or at_once
            return self._try_to_freeze()

    def _try_to_freeze(self) -> bool:
        self._is_frozen = self._is_frozen or not self._is_busy()
        return self._is_frozen

    def _is_busy(self) -> bool:
        return not all(it and it.is_paused for it in self._in_worker.values())
