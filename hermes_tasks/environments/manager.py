"""The entry point through which calls get their environment."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from hermes_tasks.backends.base import BackendError
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.environment import Environment, check_still_waiting
from hermes_tasks.environments.guest_replacer import GuestReplacer
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.lifetimes import LifetimeUpdater
from hermes_tasks.environments.notices import diverged_notice, new_environment_notices
from hermes_tasks.environments.output import Emit
from hermes_tasks.model.errors import BrokerUnavailableError, StoreError
from hermes_tasks.model.formats import NewerFormatError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store import recovery
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, retry_while_unavailable

MAX_START_ATTEMPTS = 5
logger = logging.getLogger(__name__)


class _PendingStart:
    """One attempt to get a session's environment. It continues even if all waiting calls are cancelled."""

    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.outcome: Future[Environment | None] = Future()
        self.listeners: list[Emit] = []
        self.is_wanted = True
        self._last_message = ""

    def progress(self, message: str) -> None:
        """Send a progress event to the waiting calls. Raise if the start has been abandoned."""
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
    """Provides each call with its session's environment.

    If this worker holds a live environment with the right fingerprint, the call uses it without the session's
    lock. Otherwise one thread asks `Lifecycle` for it, and all of the session's calls wait for that thread.
    They can therefore be cancelled while they wait, and they share one failure.
    """

    def __init__(
        self, store: Store, lifecycle: Lifecycle, lifetimes: LifetimeUpdater, replacer: GuestReplacer
    ) -> None:
        self._replacer = replacer
        self._store = store
        self._lifecycle = lifecycle
        self._lifetimes = lifetimes
        self._starts: dict[str, _PendingStart] = {}
        """By session token."""
        self._lock = threading.Lock()

    @contextmanager
    def on_demand(
        self,
        call: ClaimedCall,
        settings: ProfileSettings,
        cancel_scope: CancelScope,
        emit: Emit,
        notices: list[str],
        inherited: Environment | None = None,
    ) -> Iterator[Callable[[], Environment]]:
        """Yield a function that returns the call's environment, and starts it on first use if necessary.

        The call and its nested calls keep that environment until the block ends, even if it is retired.
        Progress events go to `emit`, and notices for the model are appended to `notices`. `inherited` is
        the environment in which an earlier worker has started the call's work.
        """
        if call.other_copies:
            workers = ", ".join(call.other_copies)
            logger.warning(
                "The workspace %s has an older copy on %s, which is kept.", call.session.key, workers
            )
            notices.append(diverged_notice(workers))
        if call.takeover:
            notices.extend(call.takeover.notices)
        if inherited:
            yield lambda: inherited
            return
        environment: Environment | None = None
        lock = threading.Lock()  # nested calls run in threads of their own

        def get_environment() -> Environment:
            nonlocal environment
            with lock:
                if environment is None:
                    environment = self._enter_and_record(call, settings, cancel_scope, emit, notices)
                return environment

        try:
            yield get_environment
        finally:
            if environment is not None:
                self._lifecycle.release(environment)

    @contextmanager
    def resume(
        self, environment_id: str, cancel_scope: CancelScope, give_up_at: float
    ) -> Iterator[Environment]:
        """Yield the environment of a call that is being taken over, or raise `CallFailedError`."""
        while True:
            with suppress(BackendError, BrokerUnavailableError, CallFailedError):
                environment = self._lifecycle.attach(environment_id)
                if environment is None or environment.enter(even_if_retired=True):
                    break
            check_still_waiting(cancel_scope, give_up_at, None)
            time.sleep(TIMINGS.reconnect_interval)
        if environment is None:
            raise call_error("session_closed" if cancel_scope.reason == "session_closed" else "worker_lost")
        try:
            yield environment
        finally:
            self._lifecycle.release(environment)

    def note_end(self, call: ClaimedCall) -> None:
        """Have a save follow a call even if it used no environment, since its claim marked the session."""
        if environment := self._lifecycle.held.get(call.session.environment or ""):
            environment.count_finished_call()

    def close(self, call: ClaimedCall) -> None:
        """Terminate a closed session's environments, and abandon a start that is under way."""
        if start := self._starts.get(call.session.token):
            start.is_wanted = False
        if environment := self._lifecycle.held.get(call.session.environment or ""):
            self._lifetimes.update(environment)  # the retention period starts now, so it must be current
        self._lifecycle.close(call)

    def close_children(
        self, call: ClaimedCall, arguments: dict[str, Any], cancel_scope: CancelScope, give_up_at: float
    ) -> None:
        """Have the guest, if there is one, stop the work of closed child sessions. Never start one.

        While the environment is out of reach, keep trying until `give_up_at`.
        """
        while True:
            try:
                if environment := self._lifecycle.obtain(call, lambda _: None, create=False):
                    environment.request("close_sessions", arguments, Message, cancel_scope)
                return
            except BackendError as error:
                failure = _to_call_failure(error)
            except CallFailedError as error:
                if error.code != "environment_lost":
                    raise
                failure = error
            cancel_scope.raise_if_cancelled()
            if time.monotonic() > give_up_at:
                raise failure
            time.sleep(TIMINGS.reconnect_interval)

    def _enter_and_record(
        self,
        call: ClaimedCall,
        settings: ProfileSettings,
        cancel_scope: CancelScope,
        emit: Emit,
        notices: list[str],
    ) -> Environment:
        """Return the session's environment, with this call counted as running in it.

        The call's record then names that environment. Usually the claim has seen to that.
        """
        recorded = call.environment
        environment = self._lifecycle.held.get(call.session.environment or "")
        if not (
            environment is not None
            and environment.record.id == recorded  # otherwise this worker may not be its holder
            and environment.record.fingerprint == settings.fingerprint
            and not self._replacer.is_due(environment)  # `Lifecycle.obtain` replaces its guest
            and environment.enter()
        ):
            if recorded:  # it may be about to end, and a takeover would then give the call up for lost
                self._record(call, None, [], cancel_scope)
            recorded, environment = None, self._wait_for_start(call, settings, cancel_scope, emit)
        try:
            is_new = call.session.last_environment != environment.record.id
            # Each session that shares the environment is told of it once.
            news = [*new_environment_notices(call, environment), *settings.notices] if is_new else []
            if news and not call.shows_notices:  # they are kept for a call whose result the model reads
                is_new, news = False, []
            if is_new or recorded != environment.record.id:
                inherited = call.takeover.notices if call.takeover else []
                self._record(call, environment.record.id, [*inherited, *news], cancel_scope, is_told=is_new)
            notices.extend(news)
        except BaseException:
            self._lifecycle.release(environment)
            raise
        return environment

    def _record(
        self,
        call: ClaimedCall,
        environment_id: str | None,
        notices: list[str],
        cancel_scope: CancelScope,
        *,
        is_told: bool = False,
    ) -> None:
        """Store where a call is about to run. Without that, a takeover could start it a second time."""
        record = partial(
            recovery.record_environment, self._store, call, environment_id, notices, is_told=is_told
        )
        try:
            is_ours = retry_while_unavailable(record, lambda: not cancel_scope.reason)
        except BrokerUnavailableError as error:
            cancel_scope.raise_if_cancelled()
            raise _to_call_failure(error) from None
        if not is_ours:
            raise call_error("worker_lost", started=False)

    def _wait_for_start(
        self, call: ClaimedCall, settings: ProfileSettings, cancel_scope: CancelScope, emit: Emit
    ) -> Environment:
        """Have `Lifecycle` provide the session's environment, and enter it."""
        environment: Environment | None = None
        is_own_start = False
        for attempt in range(MAX_START_ATTEMPTS):
            if environment is not None:
                # A start that this call began read the settings after the call did, so its settings win.
                is_suitable = is_own_start or environment.record.fingerprint == settings.fingerprint
                if is_suitable and environment.enter():
                    return environment
            with self._lock:
                is_own_start = call.session.token not in self._starts
                start = self._starts.setdefault(call.session.token, _PendingStart(settings.fingerprint))
            if attempt == 0 and start.fingerprint != settings.fingerprint:
                start.is_wanted = False  # it may be pulling an image that the session no longer uses
            if is_own_start:
                threading.Thread(target=self._start, args=(call, start), name="start", daemon=True).start()
            environment = start.wait(cancel_scope, emit)
        raise _unavailable("It keeps ending as soon as it has started")

    def _start(self, call: ClaimedCall, start: _PendingStart) -> None:
        environment, failure = None, None
        try:
            # A call that was claimed just before a Redis outage gets its environment after the outage.
            obtain = partial(self._lifecycle.obtain, call, start.progress)
            environment = retry_while_unavailable(obtain, lambda: start.is_wanted)
        except Exception as error:
            failure = _to_call_failure(error)
        with self._lock:
            del self._starts[call.session.token]
        # The calls that wait for an abandoned start do not share its failure. They try again.
        if failure is None or not start.is_wanted:
            start.outcome.set_result(environment)
        else:
            start.outcome.set_exception(failure)


def _to_call_failure(error: Exception) -> CallFailedError:
    """Convert the error of a failed start to one that is safe to show to a model."""
    if isinstance(error, CallFailedError):
        return error
    if isinstance(error, BackendError | NewerFormatError):
        return _unavailable(str(error))
    if isinstance(error, BrokerUnavailableError):
        return _unavailable("The broker is unavailable")  # the model must not learn the broker's address
    if isinstance(error, StoreError):
        return _unavailable("The broker failed on the session's records, and the worker's log has more")
    logger.error("An environment could not be started", exc_info=error)
    # The text for an errno, such as "No space left on device", reveals none of the worker's paths.
    errno = error.errno if isinstance(error, OSError) else None
    cause = f"'{os.strerror(errno)}'" if errno else type(error).__name__
    return _unavailable(f"The backend failed with {cause}, and the worker's log has more")


def _unavailable(cause: str) -> CallFailedError:
    message = f"The environment could not be started, so nothing was run. {cause.rstrip('.')}."
    return CallFailedError("backend_unavailable", message, started=False)
