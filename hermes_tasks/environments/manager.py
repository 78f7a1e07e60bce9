"""How calls get their environment: at once if it is there, or else by waiting together while it is made."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

from hermes_tasks.backends.base import BackendError
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.lifetimes import LifetimeUpdater
from hermes_tasks.environments.output import Emit
from hermes_tasks.model.errors import BrokerUnavailableError, StoreError
from hermes_tasks.model.formats import NewerFormatError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.store import sessions
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, retry_while_unavailable

MAX_START_ATTEMPTS = 5
_OTHER_FILES = "It has another workspace, so do not count on the earlier files."
_MOVED = f"The session now runs somewhere else than when it was last open. {_OTHER_FILES}"
_VANISHED = "The workspace is empty, though it had files before. Something outside the session removed them."
_FORGOTTEN = (
    "The session had been closed, or the broker had lost it. Its directory, exported variables and "
    "background processes are reset. Check that its files are still there."
)
_WHY_REPLACED = {
    "age": "The environment had reached its maximum age, and was restarted.",
    "expired": "The environment had expired while idle, and was restarted.",
    "lost": "The environment was lost, and was restarted.",
    "memory": "The environment ran out of memory, and was restarted.",
    "settings": "The environment was restarted, because its settings have changed.",
    "stopped": "The environment was restarted, because its worker had been stopped.",
}
logger = logging.getLogger(__name__)


class _PendingStart:
    """One attempt to get a session's environment, which goes on whatever becomes of its callers."""

    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.outcome: Future[Environment | None] = Future()
        self.listeners: list[Emit] = []
        self.is_wanted = True
        self._last_message = ""

    def progress(self, message: str) -> None:
        if not self.is_wanted:
            raise call_error("session_closed", started=False)
        if message and message != self._last_message:
            self._last_message = message
            for emit in list(self.listeners):
                emit("progress", {"message": message})

    def wait(self, cancel_scope: CancelScope, emit: Emit) -> Environment | None:
        self.listeners.append(emit)
        cancel_scope.wait(self.outcome)
        self.listeners.remove(emit)
        cancel_scope.raise_if_cancelled()
        return self.outcome.result()


class EnvironmentManager:
    def __init__(self, store: Store, lifecycle: Lifecycle) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._lifetimes = LifetimeUpdater(lifecycle)
        self._starts: dict[str, _PendingStart] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._ping_loop, name="guest-pulse", daemon=True).start()

    @contextmanager
    def on_demand(
        self,
        call: ClaimedCall,
        settings: ProfileSettings,
        cancel_scope: CancelScope,
        emit: Emit,
        notices: list[str],
    ) -> Iterator[Callable[[], Environment]]:
        """A call keeps the one that it first gets, for its nested calls too, even once that is retired."""
        if call.other_copies:
            notices.append(_diverged(call))
        entered: list[Environment] = []
        first = threading.Lock()

        def environment() -> Environment:
            with first:
                if not entered:
                    entered.append(self._enter(call, settings, cancel_scope, emit))
                    notices.extend(self._notices_for(call, settings, entered[0]))
            return entered[0]

        try:
            yield environment
        finally:
            if entered and entered[0].leave():
                record = entered[0].record
                self._lifecycle.jobs.add(
                    record.place, f"{record.id} left", lambda: self._lifecycle.reconcile(record)
                )

    def close(self, call: ClaimedCall) -> None:
        if start := self._starts.get(call.session.token):
            start.is_wanted = False
        if environment := self._lifecycle.held.get(call.session.environment or ""):
            self._lifetimes.update(environment)  # its retention starts now
        self._lifecycle.close(call)

    def existing(self, call: ClaimedCall) -> Environment | None:
        return self._lifecycle.obtain(call, lambda _: None, create=False)

    def _enter(
        self, call: ClaimedCall, settings: ProfileSettings, cancel_scope: CancelScope, emit: Emit
    ) -> Environment:
        environment = self._lifecycle.held.get(call.session.environment or "")
        is_fresh = False
        for attempt in range(MAX_START_ATTEMPTS):
            # A start that this call began has read the settings later than the call did.
            is_suitable = environment is not None and (
                is_fresh or environment.record.fingerprint == settings.fingerprint
            )
            if environment is not None and is_suitable and environment.enter():
                return environment
            with self._lock:
                is_fresh = call.session.token not in self._starts
                start = self._starts.setdefault(call.session.token, _PendingStart(settings.fingerprint))
            if not attempt and start.fingerprint != settings.fingerprint:
                start.is_wanted = False  # it may be pulling an image that nobody wants now
            if is_fresh:
                threading.Thread(target=self._start, args=(call, start), name="start", daemon=True).start()
            environment = start.wait(cancel_scope, emit)
        raise _unavailable("It keeps ending as soon as it has started")

    def _start(self, call: ClaimedCall, start: _PendingStart) -> None:
        environment, failure = None, None
        try:
            environment = self._obtain(call, start)
        except CallFailedError as error:
            failure = error
        except (BackendError, NewerFormatError) as error:
            failure = _unavailable(str(error))
        except BrokerUnavailableError:
            failure = _unavailable("The broker is unavailable")  # the model must not learn its address
        except StoreError:
            failure = _unavailable(
                "The broker failed on the session's records, and the worker's log has more"
            )
        except Exception as error:
            logger.exception("An environment could not be started")
            # The system's own words, such as that the disk is full, say nothing of the worker's.
            number = error.errno if isinstance(error, OSError) else None
            cause = f"'{os.strerror(number)}'" if number else type(error).__name__
            failure = _unavailable(f"The backend failed with {cause}, and the worker's log has more")
        with self._lock:
            del self._starts[call.session.token]
        if failure is None or not start.is_wanted:  # its callers then try again, and find out why
            start.outcome.set_result(environment)
        else:
            start.outcome.set_exception(failure)

    def _obtain(self, call: ClaimedCall, start: _PendingStart) -> Environment | None:
        """A call that was claimed just before an outage starts just after it."""
        return retry_while_unavailable(
            partial(self._lifecycle.obtain, call, start.progress), lambda: start.is_wanted
        )

    def _notices_for(
        self, call: ClaimedCall, settings: ProfileSettings, environment: Environment
    ) -> list[str]:
        """Each of the sessions that share an environment is told once that it is a new one."""
        record = environment.record
        if call.session.last_environment == record.id:
            return []
        with suppress(BrokerUnavailableError, StoreError):  # it is then told again
            sessions.record_last_environment(self._store, call.session.session_ref, record.id)
        if call.session.last_environment is None:
            news = [_VANISHED] if environment.has_lost_files else [_MOVED] if record.has_moved else []
            is_root = call.session.session_ref.startswith(call.session.key)
            return [*(news if is_root else []), *settings.notices]
        if call.session.last_environment == "forgotten":
            return [_FORGOTTEN, *settings.notices]
        files = "The workspace's files are kept." if record.files_kept else _OTHER_FILES
        files = _VANISHED if environment.has_lost_files else files
        lost = "The directory, exported variables and background processes are reset."
        return [
            f"{_WHY_REPLACED.get(record.reason, _WHY_REPLACED['lost'])} {files} {lost}",
            *settings.notices,
        ]

    def _ping_loop(self) -> None:
        while True:
            time.sleep(TIMINGS.guest_ping_interval)
            for environment in list(self._lifecycle.held.values()):
                environment.connection.ping()
            with suppress(RuntimeError):  # no thread can be started just now
                self._lifetimes.follow_settings()


def _diverged(call: ClaimedCall) -> str:
    workers = ", ".join(call.other_copies)
    logger.warning("The workspace %s has an older copy on %s, which is kept.", call.session.key, workers)
    return (
        "This session's files have diverged: more than one worker holds a copy. The newest is used, so some "
        f"earlier changes may be missing. Nothing was deleted, and an operator finds the rest on {workers}."
    )


def _unavailable(cause: str) -> CallFailedError:
    message = f"The environment could not be started, so nothing was run. {cause.rstrip('.')}."
    return CallFailedError("backend_unavailable", message, started=False)
