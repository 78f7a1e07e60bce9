"""Warm pools: environments that are started before any session needs them, and go to one session each."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from hermes_tasks.backends.base import Backend, BackendError
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.places import BackendProvider, place_id
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.environments import EnvironmentStore

REFILL_INTERVAL = 0.5
CLAIM_INTERVAL = 2
CLOSE_TIMEOUT = 10
RETRY_DELAY = 10
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class WarmEnvironment:
    profile: str
    settings: ProfileSettings
    backend: Backend
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """Also the name of its workspace, until a session has it."""
    place: str = ""
    connection: GuestConnection | None = None
    """None while it is being made."""
    start_thread: threading.Thread = field(init=False)
    started_at: float = field(default_factory=time.monotonic)

    @property
    def is_expired(self) -> bool:
        is_old = time.monotonic() - self.started_at > self.settings.profile.terminal.max_age_seconds
        return self.connection is not None and (is_old or self.connection.ended.is_set())

    def apply_settings(self, settings: ProfileSettings) -> bool:
        """Takes on `settings` if they have the same shape as its own, and says whether they do."""
        if settings.fingerprint != self.settings.fingerprint:
            return False
        self.settings, self.backend.terminal = settings, settings.profile.terminal
        return True


class WarmPool:
    def __init__(
        self,
        places: BackendProvider,
        records: EnvironmentStore,
        start: Callable[[WarmEnvironment], GuestConnection],
    ) -> None:
        self._places = places
        self._records = records
        self._start = start
        self._environments: list[WarmEnvironment] = []
        self._retry_at: dict[tuple[str, str], float] = {}
        self._last_claim: tuple[float, object] = (0, None)
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def keep_filled(self) -> None:
        threading.Thread(target=self._run, name="warm-pools", daemon=True).start()

    def take(self, profile: str, settings: ProfileSettings) -> WarmEnvironment | None:
        with self._lock:
            for warm in self._environments:
                if (
                    warm.profile == profile
                    and warm.apply_settings(settings)
                    and warm.connection
                    and not warm.is_expired
                ):
                    self._environments.remove(warm)
                    return warm
        return None

    def put_back(self, warm: WarmEnvironment) -> None:
        """Only one that no session has touched."""
        with self._lock:
            self._environments.insert(0, warm)

    def close(self) -> None:
        """The spares of a worker that is killed end by themselves, and a sweep does the rest."""
        with self._lock:
            self._closed.set()
            environments, self._environments = self._environments, []
        # One that is still being made is dropped by its maker.
        for thread in [
            self._in_background(self._destroy, it) if it.connection else it.start_thread
            for it in environments
        ]:
            thread.join(CLOSE_TIMEOUT)

    def _run(self) -> None:
        # On a timer, so that a refill seldom competes with the first call of the session that caused it.
        while not self._closed.is_set():
            try:
                self._rebalance()
            except HermesTasksError as error:
                logger.debug("The warm pools wait: %s", error)
            except Exception:
                logger.exception("Keeping the warm pools failed")
            self._closed.wait(REFILL_INTERVAL)

    def _rebalance(self) -> None:
        wanted = {name: it for name, it in self._places.served().items() if it.profile.terminal.warm_pool}
        with self._lock:
            kept: dict[str, list[WarmEnvironment]] = {name: [] for name in wanted}
            for warm in list(self._environments):
                settings = wanted.get(warm.profile)
                if warm.connection is None or (
                    settings
                    and warm.apply_settings(settings)
                    and len(kept[warm.profile]) < settings.profile.terminal.warm_pool
                    and not warm.is_expired
                ):
                    kept.get(warm.profile, []).append(warm)
                else:
                    self._environments.remove(warm)
                    self._in_background(self._destroy, warm)
        for name, settings in wanted.items():
            # One at a time, so that a profile's refills never crowd out the starts that calls wait for.
            if len(kept[name]) < settings.profile.terminal.warm_pool and all(
                it.connection for it in kept[name]
            ):
                self._start_one(name, settings)
        self._renew_claims()

    def _start_one(self, profile: str, settings: ProfileSettings) -> None:
        key = profile, settings.fingerprint
        if time.monotonic() < self._retry_at.get(key, 0):
            return
        try:
            warm = WarmEnvironment(profile, settings, self._places.backend(settings.profile.terminal))
        except BackendError:  # each of its calls is told why
            return
        if not warm.backend.can_adopt:
            logger.warning(
                "The profile %s has no warm pool: its backend needs container_persistent: false.", profile
            )
            self._retry_at[key] = float("inf")
            return
        self._renew_claims(warm)
        with self._lock:
            if not self._closed.is_set():
                self._environments.append(warm)
                warm.start_thread = self._in_background(self._provision, warm)

    def _renew_claims(self, *new: WarmEnvironment) -> None:
        """So that no sweep takes them for orphans."""
        environments = [*self._environments, *new]
        state = [it.id for it in environments], sum(it.connection is not None for it in environments)
        at, known = self._last_claim
        if (environments or known) and (state != known or time.monotonic() > at + CLAIM_INTERVAL):
            self._records.mark_warm(*state)
            self._last_claim = time.monotonic(), state if environments else None

    def _provision(self, warm: WarmEnvironment) -> None:
        try:
            warm.place = place_id(warm.backend)
            warm.connection = self._start(warm)
            if not self._closed.is_set():
                return
        except Exception as error:
            logger.warning(
                "An environment for the warm pool of %s could not be started. %s", warm.profile, error
            )
            self._retry_at[warm.profile, warm.settings.fingerprint] = time.monotonic() + RETRY_DELAY
        with self._lock, suppress(ValueError):
            self._environments.remove(warm)
        self._destroy(warm)

    def _destroy(self, warm: WarmEnvironment) -> None:
        if warm.connection is not None:
            warm.connection.close()
        with suppress(BackendError, HermesTasksError, OSError):  # a sweep then does
            warm.backend.destroy(warm.id)
            warm.backend.remove_workspace(warm.id)
            self._records.unmark_warm(warm.id)

    def _in_background(
        self, work: Callable[[WarmEnvironment], None], warm: WarmEnvironment
    ) -> threading.Thread:
        thread = threading.Thread(target=work, args=(warm,), name="warm-pool", daemon=True)
        thread.start()
        return thread
