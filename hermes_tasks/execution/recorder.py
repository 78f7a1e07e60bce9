"""What a worker tells Redis of one top-level call: its events, its audit entries and its result."""

import heapq
import itertools
import logging
import threading
import time
from contextlib import suppress
from typing import Any

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.outbox import BATCH_ITEMS, Outbox
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError, StoreError
from hermes_tasks.model.result import Result
from hermes_tasks.store import audit, calls
from hermes_tasks.store.archive import GAP_NOTICE, Archive, build_archive
from hermes_tasks.store.calls import ProposedCall, Report
from hermes_tasks.store.connection import Store

SENDERS = 4
"""Fewer than the store's connections, so that a result or a claim always finds one."""
SHORTEST_DELAY_SECONDS = 0.02
LONGEST_DELAY_SECONDS = 0.5
DELAY_PER_WRITE_SECONDS = 0.001
"""A call that keeps printing is sent in ever larger pieces, since Redis keeps something of each."""
logger = logging.getLogger(__name__)


class ReportFlusher:
    """Sends what journals have waiting, from threads that no call waits for."""

    def __init__(self) -> None:
        self._due: list[tuple[float, int, CallRecorder]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        for _ in range(SENDERS):
            threading.Thread(target=self._deliver, name="postman", daemon=True).start()

    def visit(self, recorder: "CallRecorder", at: float) -> None:
        with self._changed:
            heapq.heappush(self._due, (at, next(self._order), recorder))
            self._changed.notify()

    def _deliver(self) -> None:
        while True:
            try:
                with suppress(HermesTasksError):  # its call's own thread finds out
                    self._next().deliver()
            except Exception:  # this thread serves every session
                logger.exception("A call's live events were held back")

    def _next(self) -> "CallRecorder":
        with self._changed:
            while not self._due or self._due[0][0] > time.monotonic():
                self._changed.wait(self._due[0][0] - time.monotonic() if self._due else None)
            if len(self._due) > 1:  # another sender must watch the clock meanwhile
                self._changed.notify()
            return heapq.heappop(self._due)[2]


class CallRecorder:
    """Events never wait for Redis, and a result never waits for events: it takes along those that are left.

    No command is held up for an outage. What it reports meanwhile is sent later.
    """

    def __init__(self, store: Store, flusher: ReportFlusher, call_id: str, lease_id: str) -> None:
        self.call_id = call_id
        self.lease_id = lease_id
        self.notices: list[str] = []
        self.final_audit_entry: audit.AuditEntry | None = None
        self.proposed: list[ProposedCall] = []
        """These two are stored with the result."""
        self._store = store
        self._flusher = flusher
        self._outbox = Outbox()
        self._quiet_until = 0.0
        self._deliveries = 0
        self._is_scheduled = self._is_closed = False
        self._last: tuple[Result, Archive, list[Report]] | None = None
        self._lock = threading.Lock()
        self._sending = threading.Lock()

    def emit(self, kind: str, facts: dict[str, Any]) -> None:
        with self._lock:
            if not self._outbox.add_event(kind, facts) and GAP_NOTICE not in self.notices:
                self.notices.append(GAP_NOTICE)
            self._schedule()

    def record(self, entry: audit.AuditEntry, *, at_once: bool) -> None:
        """What is about to run is on record first. An end can share a round trip with the next start."""
        with self._lock:
            self._outbox.add_entry(entry)
        if at_once:
            with self._sending:
                while self._outbox.waiting_entries and self._try_to_send():
                    pass
        with self._lock:
            self._schedule()

    def deliver(self) -> None:
        """Sends one batch, so that the postman takes calls in turn."""
        if self._sending.acquire(blocking=False):
            try:
                self._deliveries += 1
                self._try_to_send()
            finally:
                self._sending.release()
        with self._lock:
            self._is_scheduled = False
            self._schedule()

    def finish(self, result: Result) -> bool:
        """Stores the result, with all that is still waiting. Raises if Redis is away, and can be repeated."""
        with suppress(StoreError):  # it is logged, and the call must end all the same
            while self._outbox.waiting_entries > BATCH_ITEMS:  # after an outage: too many for one script
                with self._sending:
                    self._send()
        if self._last is None or self._last[0] is not result:
            with self._lock:
                self._is_closed = True
                reports, output, has_all_output = self._outbox.remainder()
            self._last = result, build_archive(result, output, has_all_output=has_all_output), reports
        _, archive, reports = self._last
        is_stored = calls.finish(
            self._store, self.call_id, self.lease_id, archive, self.final_audit_entry, self.proposed, reports
        )
        self._last = None  # the postman may still hold this journal
        return is_stored

    def _schedule(self) -> None:
        if self._outbox and not self._is_scheduled and not self._is_closed:
            self._is_scheduled = True
            delay = min(self._deliveries * DELAY_PER_WRITE_SECONDS, LONGEST_DELAY_SECONDS)
            due = time.monotonic() + max(delay, SHORTEST_DELAY_SECONDS)
            self._flusher.visit(self, max(due, self._quiet_until))

    def _try_to_send(self) -> bool:
        if self._is_closed or time.monotonic() < self._quiet_until:
            return False
        try:
            self._send()
        except BrokerUnavailableError:
            self._quiet_until = time.monotonic() + TIMINGS.reply_timeout
            return False
        return True

    def _send(self) -> None:
        with self._lock:
            batch = self._outbox.batch()
        if batch:
            calls.report(self._store, self.call_id, self.lease_id, [it.report() for it in batch])
            with self._lock:
                self._outbox.remove(batch)
