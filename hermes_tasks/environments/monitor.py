"""The timer that looks after the environments which a worker holds."""

import threading
import time
from contextlib import suppress

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.lifetimes import LifetimeUpdater
from hermes_tasks.environments.saver import Saver


class EnvironmentMonitor:
    """Periodically pings the guests of held environments, saves them, and applies reloaded settings."""

    def __init__(self, lifecycle: Lifecycle, lifetimes: LifetimeUpdater, saver: Saver) -> None:
        self._saver = saver
        self._lifecycle = lifecycle
        self._lifetimes = lifetimes

    def start(self) -> None:
        threading.Thread(target=self._run, name="guest-ping", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(TIMINGS.guest_ping_interval)
            environments = list(self._lifecycle.held.values())
            for environment in environments:
                environment.connection.ping()
            with suppress(RuntimeError):  # the process cannot start a thread now, so try at the next tick
                self._lifetimes.schedule_updates(environments)
                self._saver.schedule()
