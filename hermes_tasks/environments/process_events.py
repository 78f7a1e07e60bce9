"""Stores the events of background processes in Redis: their starts, pattern matches, exits and CPU time."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from hermes_tasks.common.text import replace_surrogates
from hermes_tasks.common.throttle import Throttle
from hermes_tasks.environments.output import plain_text
from hermes_tasks.environments.replies import CpuTimeEvent, ProcessEvent, parse_as
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError
from hermes_tasks.store import processes, sessions, summaries
from hermes_tasks.store.connection import Store, retry_while_unavailable

MIN_EVENT_BYTES = 16_000
"""Each event counts as at least this size, which bounds the number of queued events."""
MAX_ENVIRONMENT_BYTES = 16_000_000
CONGESTION_BYTES = 32_000_000
"""When all environments together have this much queued, the smaller limit below applies to each."""
MAX_ENVIRONMENT_BYTES_IF_CONGESTED = 1_100_000
MAX_TEXT_CHARS = 2000
FLUSH_TIMEOUT = 5
logger = logging.getLogger(__name__)


class ProcessEventWriter:
    """Writes events from a queue on its own thread, so that a guest's reader never waits for Redis."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: SimpleQueue[tuple[str, int, Callable[[], object]]] = SimpleQueue()
        self._queued_bytes: Counter[str] = Counter()
        """By environment id."""
        self._cpu_times: dict[str, int] = {}
        self._lock = threading.Lock()
        self._log_throttle = Throttle()
        threading.Thread(target=self._run, name="process-events", daemon=True).start()

    def enqueue(self, environment_id: str, mask: Masker, message: dict[str, Any]) -> None:
        """Queue an event, or drop it if its environment has used up its share of the queue."""
        event = parse_as(ProcessEvent, message)
        size = max(MIN_EVENT_BYTES, _size_of(event.model_dump()))
        with self._lock:
            is_congested = self._queued_bytes.total() >= CONGESTION_BYTES
            limit = MAX_ENVIRONMENT_BYTES_IF_CONGESTED if is_congested else MAX_ENVIRONMENT_BYTES
            has_room = self._queued_bytes[environment_id] + size <= limit
            if has_room:
                self._queued_bytes[environment_id] += size
        if has_room:
            self._queue.put((environment_id, size, partial(self._store_event, environment_id, mask, event)))
        elif self._log_throttle.allows(environment_id):
            logger.warning("Events of the environment %s are dropped: too many are waiting.", environment_id)

    def enqueue_cpu_time(self, environment_id: str, message: dict[str, Any]) -> None:
        """Queue an environment's total CPU time. Only the latest waits, so it displaces no other event."""
        total_ms = parse_as(CpuTimeEvent, message).cpu_ms
        with self._lock:
            is_queued = environment_id in self._cpu_times
            self._cpu_times[environment_id] = total_ms
        if not is_queued:
            self._queue.put((environment_id, 0, partial(self._store_cpu_time, environment_id)))

    def flush(self) -> None:
        """Wait up to `FLUSH_TIMEOUT` for the events that are queued now to be stored."""
        done = threading.Event()
        self._queue.put(("", 0, done.set))
        done.wait(FLUSH_TIMEOUT)

    def _run(self) -> None:
        while True:
            environment_id, size, step = self._queue.get()
            try:
                retry_while_unavailable(step, seconds=math.inf)
            except HermesTasksError as error:
                if self._log_throttle.allows(str(error)):
                    logger.error("An event of a background process was dropped. %s", error)
            except Exception:  # this thread serves every session, so it must survive
                logger.exception("An event of a background process was dropped")
            with self._lock:
                self._queued_bytes -= Counter({environment_id: size})

    def _store_cpu_time(self, environment_id: str) -> None:
        with self._lock:
            total_ms = self._cpu_times.pop(environment_id)
        with suppress(BrokerUnavailableError):  # the next total includes this one
            summaries.record_cpu_time(self._store, environment_id, total_ms)

    def _store_event(self, environment_id: str, mask: Masker, event: ProcessEvent) -> None:
        state, output = event.process, plain_text(event.process.output, mask)
        fields = {"call_id": mask(event.call_id), "process_id": state.id, "text": output[-MAX_TEXT_CHARS:]}
        texts = {name: mask(replace_surrogates(getattr(state, name))) for name in ("command", "cwd")}
        process = state.model_dump() | texts | {"output": output}
        if event.type == "process_matched":
            sessions.emit_event(
                self._store, event.session_ref, event.type, fields | {"pattern": mask(event.pattern)}
            )
        elif event.type == "process_started":
            process["output"] = ""  # the output so far may end in the middle of a secret
            processes.record_start(
                self._store, environment_id, event.session_ref, process, event.call_id, event.notify
            )
        else:
            notification = fields | {"exit_code": state.exit_code or 0} if event.notify else None
            processes.record_end(self._store, environment_id, event.session_ref, process, notification)


def _size_of(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    return len(value) if isinstance(value, str | bytes) else 0
