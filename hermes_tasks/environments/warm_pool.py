"""Warm pools: environments that are started before any session needs them, and go to one session each."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from hermes_tasks.backends.base import Backend, BackendError
from hermes_tasks.config.settings import Settings
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.places import BackendProvider, place_of
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.environments import EnvironmentStore

LOOK_SECONDS = 0.5
CLAIM_SECONDS = 2
CLOSE_SECONDS = 10
RETRY_SECONDS = 10
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class WarmEnvironment:
    profile: str
    settings: Settings
    backend: Backend
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """Also the name of its workspace, until a session has it."""
    place: str = ""
    link: GuestConnection | None = None
    """None while it is being made."""
    maker: threading.Thread = field(init=False)
    began: float = field(default_factory=time.monotonic)

    @property
    def is_spent(self) -> bool:
        is_old = time.monotonic() - self.began > self.settings.profile.terminal.max_age_seconds
        return self.link is not None and (is_old or self.link.ended.is_set())

    def follow(self, settings: Settings) -> bool:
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
        self._spares: list[WarmEnvironment] = []
        self._not_before: dict[tuple[str, str], float] = {}
        self._claimed: tuple[float, object] = (0, None)
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def keep_filled(self) -> None:
        threading.Thread(target=self._keep, name="warm-pools", daemon=True).start()

    def take(self, profile: str, settings: Settings) -> WarmEnvironment | None:
        with self._lock:
            for spare in self._spares:
                if spare.profile == profile and spare.follow(settings) and spare.link and not spare.is_spent:
                    self._spares.remove(spare)
                    return spare
        return None

    def give_back(self, spare: WarmEnvironment) -> None:
        """Only one that no session has touched."""
        with self._lock:
            self._spares.insert(0, spare)

    def close(self) -> None:
        """The spares of a worker that is killed end by themselves, and a sweep does the rest."""
        with self._lock:
            self._closed.set()
            spares, self._spares = self._spares, []
        # One that is still being made is dropped by its maker.
        for thread in [self._in_background(self._drop, it) if it.link else it.maker for it in spares]:
            thread.join(CLOSE_SECONDS)

    def _keep(self) -> None:
        # On a timer, so that a refill seldom competes with the first call of the session that caused it.
        while not self._closed.is_set():
            try:
                self._balance()
            except HermesTasksError as error:
                logger.debug("The warm pools wait: %s", error)
            except Exception:
                logger.exception("Keeping the warm pools failed")
            self._closed.wait(LOOK_SECONDS)

    def _balance(self) -> None:
        wanted = {name: it for name, it in self._places.served().items() if it.profile.terminal.warm_pool}
        with self._lock:
            kept: dict[str, list[WarmEnvironment]] = {name: [] for name in wanted}
            for spare in list(self._spares):
                settings = wanted.get(spare.profile)
                if spare.link is None or (
                    settings
                    and spare.follow(settings)
                    and len(kept[spare.profile]) < settings.profile.terminal.warm_pool
                    and not spare.is_spent
                ):
                    kept.get(spare.profile, []).append(spare)
                else:
                    self._spares.remove(spare)
                    self._in_background(self._drop, spare)
        for name, settings in wanted.items():
            # One at a time, so that a profile's refills never crowd out the starts that calls wait for.
            if len(kept[name]) < settings.profile.terminal.warm_pool and all(it.link for it in kept[name]):
                self._order(name, settings)
        self._claim()

    def _order(self, profile: str, settings: Settings) -> None:
        key = profile, settings.fingerprint
        if time.monotonic() < self._not_before.get(key, 0):
            return
        try:
            spare = WarmEnvironment(profile, settings, self._places.backend(settings.profile.terminal))
        except BackendError:  # each of its calls is told why
            return
        if not spare.backend.can_adopt:
            logger.warning(
                "The profile %s has no warm pool: its backend needs container_persistent: false.", profile
            )
            self._not_before[key] = float("inf")
            return
        self._claim(spare)
        with self._lock:
            if not self._closed.is_set():
                self._spares.append(spare)
                spare.maker = self._in_background(self._make, spare)

    def _claim(self, *new: WarmEnvironment) -> None:
        """So that no sweep takes them for orphans."""
        spares = [*self._spares, *new]
        state = [it.id for it in spares], sum(it.link is not None for it in spares)
        at, known = self._claimed
        if (spares or known) and (state != known or time.monotonic() > at + CLAIM_SECONDS):
            self._records.claim_spares(*state)
            self._claimed = time.monotonic(), state if spares else None

    def _make(self, spare: WarmEnvironment) -> None:
        try:
            spare.place = place_of(spare.backend)
            spare.link = self._start(spare)
            if not self._closed.is_set():
                return
        except Exception as error:
            logger.warning(
                "An environment for the warm pool of %s could not be started. %s", spare.profile, error
            )
            self._not_before[spare.profile, spare.settings.fingerprint] = time.monotonic() + RETRY_SECONDS
        with self._lock, suppress(ValueError):
            self._spares.remove(spare)
        self._drop(spare)

    def _drop(self, spare: WarmEnvironment) -> None:
        if spare.link is not None:
            spare.link.close()
        with suppress(BackendError, HermesTasksError, OSError):  # a sweep then does
            spare.backend.destroy(spare.id)
            spare.backend.remove_workspace(spare.id)
            self._records.forget_spare(spare.id)

    def _in_background(
        self, work: Callable[[WarmEnvironment], None], spare: WarmEnvironment
    ) -> threading.Thread:
        thread = threading.Thread(target=work, args=(spare,), name="warm-pool", daemon=True)
        thread.start()
        return thread
