"""Writes a top-level call's events, audit entries and result to Redis."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.outbox import MAX_BATCH_ITEMS, Outbox
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError, StoreError
from hermes_tasks.model.result import Result
from hermes_tasks.store import audit, calls
from hermes_tasks.store.archive import GAP_NOTICE, Archive, build_archive
from hermes_tasks.store.calls import CpuTime, ProposedCall, Report
from hermes_tasks.store.connection import Store

FLUSH_THREADS = 4
"""Fewer than the store has connections, so that a result or a claim always gets a connection."""
MIN_FLUSH_DELAY = 0.02
MAX_FLUSH_DELAY = 0.5
DELAY_PER_FLUSH = 0.001
"""Each flush lengthens a call's next delay, because every write has an overhead in Redis's memory."""
logger = logging.getLogger(__name__)


class ReportFlusher:
    """Flushes recorders at their scheduled times, from background threads that all calls share."""

    def __init__(self) -> None:
        self._due: list[tuple[float, int, CallRecorder]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        for _ in range(FLUSH_THREADS):
            threading.Thread(target=self._run, name="report-flusher", daemon=True).start()

    def schedule(self, recorder: "CallRecorder", at: float) -> None:
        """Call `recorder.flush` at the monotonic time `at`."""
        with self._changed:
            heapq.heappush(self._due, (at, next(self._order), recorder))
            self._changed.notify()

    def _run(self) -> None:
        while True:
            try:
                with suppress(HermesTasksError):  # the call's own thread will meet the same error
                    self._wait_for_next().flush()
            except Exception:  # this thread serves every session, so it must not end
                logger.exception("A call's live events were held back")

    def _wait_for_next(self) -> "CallRecorder":
        with self._changed:
            while not self._due or self._due[0][0] > time.monotonic():
                self._changed.wait(self._due[0][0] - time.monotonic() if self._due else None)
            if len(self._due) > 1:  # another thread must wait for the next one meanwhile
                self._changed.notify()
            return heapq.heappop(self._due)[2]


class CallRecorder:
    """Buffers the reports of one top-level call and its nested calls, and finally stores the result.

    Emitting an event never waits for Redis: the flusher sends it shortly afterwards, or after an outage. The
    result does not wait for the flusher either, because `finish` stores whatever is still buffered.
    """

    def __init__(
        self,
        store: Store,
        flusher: ReportFlusher,
        call_id: str,
        lease_id: str,
        on_lease_lost: Callable[[], object],
    ) -> None:
        self.call_id = call_id
        self.lease_id = lease_id
        self.notices: list[str] = []
        self.final_audit_entry: audit.AuditEntry | None = None
        """The call's audit entry as of its end. `finish` stores it with the result."""
        self.proposed: list[ProposedCall] = []
        """`finish` stores these too."""
        self.cpu_time = CpuTime()
        self._store = store
        self._flusher = flusher
        self._on_lease_lost = on_lease_lost
        self._outbox = Outbox()
        self._retry_at = 0.0
        self._flushes = 0
        self._is_scheduled = self._is_closed = False
        self._prepared: tuple[Result, Archive, list[Report]] | None = None
        self._lock = threading.Lock()
        self._send_lock = threading.Lock()

    def emit(self, kind: str, fields: dict[str, Any]) -> None:
        """Buffer a live event. If the buffer is full, drop the event and add a notice to the result."""
        with self._lock:
            if not self._outbox.add_event(kind, fields) and GAP_NOTICE not in self.notices:
                self.notices.append(GAP_NOTICE)
            self._schedule()

    def add_engine_time(self, cpu_seconds: float) -> None:
        self.cpu_time.engine_ms += round(cpu_seconds * 1000)

    def skip_output(self, lengths: dict[str, int]) -> None:
        """Continue the live output after the characters that an earlier worker has stored, by stream."""
        self._outbox.skip_output(lengths)

    def record(self, entry: audit.AuditEntry, *, at_once: bool) -> None:
        """Buffer an audit entry. With `at_once`, also send it before returning, unless Redis is unavailable.

        A call's start is sent at once, so that it is on record before the tool runs. A nested call's end can
        wait, and share a round trip with the next start.
        """
        with self._lock:
            self._outbox.add_audit_entry(entry)
        if at_once:
            with self._send_lock:
                while self._outbox.waiting_audit_entries and self._try_to_send():
                    pass
        with self._lock:
            self._schedule()

    def send_buffered(self) -> None:
        """Send what is buffered now. Raise `BrokerUnavailableError` if Redis is unavailable."""
        with self._send_lock:
            last_number = self._outbox.last_number  # a program may go on printing meanwhile
            while self._outbox.has_item_up_to(last_number):
                self._send()

    def flush(self) -> None:
        """Send one batch and schedule the next, so that no call monopolises the flusher."""
        if self._send_lock.acquire(blocking=False):
            try:
                self._flushes += 1
                self._try_to_send()
            finally:
                self._send_lock.release()
        with self._lock:
            self._is_scheduled = False
            self._schedule()

    def finish(self, result: Result) -> bool:
        """Store the result, with everything that is still buffered. Return whether the call was still ours.

        Raise `BrokerUnavailableError` if Redis is unavailable. It is then safe to call this again.
        """
        with suppress(StoreError):  # the store has logged it, and the call must still end
            # After an outage there may be too many entries for one script.
            while self._outbox.waiting_audit_entries > MAX_BATCH_ITEMS:
                with self._send_lock:
                    self._send()
        # The archive is built once, and reused if this method is called again after an outage.
        if self._prepared is None or self._prepared[0] is not result:
            with self._lock:
                self._is_closed = True
                reports, output, has_all_output = self._outbox.remainder()
            self._prepared = result, build_archive(result, output, has_all_output=has_all_output), reports
        _, archive, reports = self._prepared
        is_stored = calls.finish(
            self._store,
            self.call_id,
            self.lease_id,
            archive,
            self.final_audit_entry,
            self.proposed,
            reports,
            self.cpu_time,
        )
        self._prepared = None  # free it, because the flusher may still refer to this recorder
        return is_stored

    def _schedule(self) -> None:
        if self._outbox and not self._is_scheduled and not self._is_closed:
            self._is_scheduled = True
            delay = min(self._flushes * DELAY_PER_FLUSH, MAX_FLUSH_DELAY)
            due = time.monotonic() + max(delay, MIN_FLUSH_DELAY)
            self._flusher.schedule(self, max(due, self._retry_at))

    def _try_to_send(self) -> bool:
        if self._is_closed or time.monotonic() < self._retry_at:
            return False
        try:
            self._send()
        except BrokerUnavailableError:
            self._retry_at = time.monotonic() + TIMINGS.reply_timeout
            return False
        return True

    def _send(self) -> None:
        with self._lock:
            batch = self._outbox.batch()
        if batch:
            # A worker that wakes from a freeze may get here before its heartbeat, and must start no tool.
            if not calls.report(self._store, self.call_id, self.lease_id, [it.report() for it in batch]):
                self._on_lease_lost()
            with self._lock:
                self._outbox.remove(batch)
