"""Gives this worker's guest code to a running guest that has other code."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from hermes_tasks.backends import guest_sources
from hermes_tasks.backends.base import BackendError
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import short_deadline
from hermes_tasks.environments.process_events import ProcessEventWriter
from hermes_tasks.environments.replies import ActivityReply
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store.environments import EnvironmentRecord, EnvironmentStore

PAUSES = ((1, 5), (2, 10), (4, 60))
"""For how many seconds new calls wait for the running ones to end, and how many pass before the next try."""
LONG_CALL_SECONDS = 4
"""A call that has run for longer, such as a build, is unlikely to end within a pause."""
POLL_INTERVAL = 0.02
REPLACE_TIMEOUT = 30
RETRY_DELAY = 300
logger = logging.getLogger(__name__)


class _ReplaceReply(Message):
    is_replaced: bool


@dataclass
class _Schedule:
    """When to try again to replace one guest."""

    retry_at: float = 0
    pause_at: float = 0
    pauses: int = 0

    def take_pause(self) -> float:
        """Return how long new calls may be held back now."""
        if time.monotonic() < self.pause_at:
            return 0
        seconds, interval = PAUSES[min(self.pauses, len(PAUSES) - 1)]
        self.pauses, self.pause_at = self.pauses + 1, time.monotonic() + seconds + interval
        return seconds


class GuestReplacer:
    """Replaces an outdated guest before a call, if the guest has no call and no job.

    The guest replaces itself inside its environment (`guest/replacement.py`), and tells its sessions. Calls
    that always overlap would never leave it idle, so now and then new calls are held back briefly.
    """

    def __init__(self, records: EnvironmentStore, process_events: ProcessEventWriter) -> None:
        self._records = records
        self._process_events = process_events
        self._schedules: WeakKeyDictionary[Environment, _Schedule] = WeakKeyDictionary()

    def is_due(self, environment: Environment) -> bool:
        """Return whether a call should have `replace_if_idle` run before it enters the environment."""
        if environment.connection.code_digest == guest_sources.get_digest():
            return False
        schedule, now = self._schedules.setdefault(environment, _Schedule()), time.monotonic()
        return now >= schedule.retry_at and (now >= schedule.pause_at or not environment.has_calls)

    def replace_if_idle(self, environment: Environment, record: EnvironmentRecord) -> bool:
        """Replace the guest if that is due. After True, the caller must attach to the environment again.

        The caller holds the session's lock, so nothing else acts on the environment while it is retired.
        """
        if not self.is_due(environment) or record.has_processes or record.has_orphaned_calls:
            return False
        if not self._records.may_replace_guest(environment.connection.code_digest):
            return False
        schedule, is_replaced = self._schedules[environment], False
        pause = schedule.take_pause() if environment.has_calls else 0
        try:
            if pause and _get_activity(environment).longest_call_seconds > LONG_CALL_SECONDS:
                return False
            pause_ends_at = time.monotonic() + pause
            if environment.retire(pause):
                is_ready = _wait_until_idle(environment, pause_ends_at) and _can_attach(environment)
                is_replaced = is_ready and _request_replacement(environment)
        except CallFailedError as error:
            if not environment.is_alive:  # attaching again shows which code it runs
                is_replaced = True
            else:
                schedule.retry_at = time.monotonic() + RETRY_DELAY
                logger.warning("The guest of the environment %s keeps its code. %.2000r", record.id, error)
        finally:
            environment.is_retired = is_replaced
        if is_replaced:
            self._process_events.flush()  # from now on, only Redis has the logs of ended processes
        return is_replaced


def _get_activity(environment: Environment) -> ActivityReply:
    return environment.request("activity", {}, ActivityReply, short_deadline())


def _wait_until_idle(environment: Environment, deadline: float) -> bool:
    """Return whether the guest is idle by `deadline`. It keeps a call until the call's result is stored.

    This saves sending the code, which is large, in vain. The guest checks again when that arrives.
    """
    while not _get_activity(environment).idle_seconds:
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_INTERVAL)
    return True


def _can_attach(environment: Environment) -> bool:
    """Check that the guest can be reached again. A command may have removed its socket."""
    with suppress(BackendError):
        if stream := environment.backend.attach(environment.record.id):
            stream.close()
            return True
    return False


def _request_replacement(environment: Environment) -> bool:
    arguments = {
        "digest": guest_sources.get_digest(),
        "sources": guest_sources.get_sources(),
        "bytecode": guest_sources.get_bytecode(),
    }
    deadline = CancelScope()
    deadline.cancel_after(REPLACE_TIMEOUT, "time_limit")
    is_replaced = environment.request("replace", arguments, _ReplaceReply, deadline).is_replaced
    if is_replaced:
        logger.info("The guest of the environment %s now runs this worker's code.", environment.record.id)
    return is_replaced
