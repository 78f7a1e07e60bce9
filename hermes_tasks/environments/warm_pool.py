"""The warm pool: environments that are started before any session needs them."""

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
from hermes_tasks.environments.launcher import GuestLauncher
from hermes_tasks.environments.places import BackendProvider, place_id
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.environments import EnvironmentStore

REFILL_INTERVAL = 0.5
MARK_INTERVAL = 2
CLOSE_TIMEOUT = 10
RETRY_DELAY = 10
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class WarmEnvironment:
    """A started or starting environment that belongs to no session yet."""

    profile: str
    settings: ProfileSettings
    backend: Backend
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """Also the name of its workspace, until a session adopts it."""
    place: str = ""
    connection: GuestConnection | None = None
    """None while the environment is starting."""
    start_thread: threading.Thread = field(init=False)
    started_at: float = field(default_factory=time.monotonic)

    @property
    def is_expired(self) -> bool:
        is_old = time.monotonic() - self.started_at > self.settings.profile.terminal.max_age_seconds
        return self.connection is not None and (is_old or self.connection.ended.is_set())

    def apply_settings(self, settings: ProfileSettings) -> bool:
        """Switch to `settings` and return True, unless their fingerprint needs a different environment."""
        if settings.fingerprint != self.settings.fingerprint:
            return False
        self.settings, self.backend.terminal = settings, settings.profile.terminal
        return True


class WarmPool:
    """Keeps `terminal.warm_pool` environments ready for each profile. Each is used by one session only."""

    def __init__(self, provider: BackendProvider, records: EnvironmentStore, launcher: GuestLauncher) -> None:
        self.is_paused = False
        """While it is set, the pool is kept empty."""
        self._provider = provider
        self._records = records
        self._launcher = launcher
        self._environments: list[WarmEnvironment] = []
        self._retry_at: dict[tuple[str, str], float] = {}
        """By profile and fingerprint, the earliest time for the next start after a failed one."""
        self._last_marked: tuple[float, object] = (0, None)
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start the thread that keeps the warm pool filled."""
        threading.Thread(target=self._run, name="warm-pools", daemon=True).start()

    def take(self, profile: str, settings: ProfileSettings) -> WarmEnvironment | None:
        """Remove and return a ready environment that matches `settings`, if there is one."""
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
        """Undo `take`. No session may have used the environment."""
        with self._lock:
            self._environments.insert(0, warm)

    def close(self) -> None:
        """Destroy all warm environments. If the worker is killed instead, a sweep cleans up after them."""
        with self._lock:
            self._closed.set()
            environments, self._environments = self._environments, []
        # An environment that is still starting is destroyed by the thread that starts it.
        threads = [
            self._in_background(self._destroy, warm) if warm.connection else warm.start_thread
            for warm in environments
        ]
        for thread in threads:
            thread.join(CLOSE_TIMEOUT)

    def _run(self) -> None:
        # Refill on a timer instead of in `take`, so that a refill seldom slows a session's first call.
        while not self._closed.is_set():
            try:
                self._rebalance()
            except HermesTasksError as error:
                logger.debug("The warm pools wait: %s", error)
            except Exception:
                logger.exception("Keeping the warm pools failed")
            self._closed.wait(REFILL_INTERVAL)

    def _rebalance(self) -> None:
        """Destroy outdated and surplus environments, and start one for each profile that has too few."""
        served = {} if self.is_paused else self._provider.served()
        wanted = {name: it for name, it in served.items() if it.profile.terminal.warm_pool}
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
            # Start one at a time, so that refills do not crowd out the starts that calls are waiting for.
            is_starting = any(warm.connection is None for warm in kept[name])
            if len(kept[name]) < settings.profile.terminal.warm_pool and not is_starting:
                self._start_one(name, settings)
        self._renew_marks()

    def _start_one(self, profile: str, settings: ProfileSettings) -> None:
        key = profile, settings.fingerprint
        if time.monotonic() < self._retry_at.get(key, 0):
            return
        try:
            warm = WarmEnvironment(profile, settings, self._provider.backend(settings.profile.terminal))
        except BackendError:  # the profile's calls report the same error
            return
        if not warm.backend.can_adopt:
            logger.warning(
                "The profile %s has no warm pool: its backend needs container_persistent: false.", profile
            )
            self._retry_at[key] = float("inf")
            return
        self._renew_marks(warm)
        with self._lock:
            if not self._closed.is_set():
                self._environments.append(warm)
                warm.start_thread = self._in_background(self._provision, warm)

    def _renew_marks(self, *new: WarmEnvironment) -> None:
        """Mark the environments as warm in Redis. They have no record, so a sweep would destroy them."""
        environments = [*self._environments, *new]
        state = [it.id for it in environments], sum(it.connection is not None for it in environments)
        marked_at, marked_state = self._last_marked
        is_stale = state != marked_state or time.monotonic() > marked_at + MARK_INTERVAL
        if (environments or marked_state) and is_stale:
            self._records.mark_warm(*state)
            self._last_marked = time.monotonic(), state if environments else None

    def _provision(self, warm: WarmEnvironment) -> None:
        try:
            warm.place = place_id(warm.backend)
            spec = self._launcher.build_spec(warm.id, warm.profile, warm.settings)
            warm.connection = self._launcher.launch(warm.backend, spec, warm.settings, fencing_token=1)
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
        with suppress(BackendError, HermesTasksError, OSError):  # a sweep removes what is left
            warm.backend.destroy(warm.id)
            warm.backend.remove_workspace(warm.id)
            self._records.unmark_warm(warm.id)

    def _in_background(
        self, work: Callable[[WarmEnvironment], None], warm: WarmEnvironment
    ) -> threading.Thread:
        thread = threading.Thread(target=work, args=(warm,), name="warm-pool", daemon=True)
        thread.start()
        return thread
