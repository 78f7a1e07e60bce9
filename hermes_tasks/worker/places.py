"""Finds out which places a worker's profiles lead to.

A profile's settings name a destination, such as a Docker socket or an SSH host. Only the backend can say
which place that is: two workers with the same socket path may reach different Docker daemons.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from hermes_tasks.backends.base import Backend, BackendContext, BackendError
from hermes_tasks.backends.registry import backend_for
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.places import BackendGroup, destination_id, place_id
from hermes_tasks.masking.masker import Masker
from hermes_tasks.worker.config_watcher import ConfigWatcher


class PlaceRegistry:
    """Creates the backends of the served profiles, and remembers the place of each destination.

    It is the `BackendProvider` that the package `environments` uses.
    """

    def __init__(self, config_watcher: ConfigWatcher, backend_context: BackendContext) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called when a destination's place becomes known or changes."""
        self._config_watcher = config_watcher
        self._backend_context = backend_context
        self._places_by_destination: dict[str, str] = {}
        self._probes: dict[str, threading.Thread] = {}

    def settings(self, profile: str) -> ProfileSettings:
        return self._config_watcher.current().settings(profile)

    def served(self) -> dict[str, ProfileSettings]:
        return self._config_watcher.loaded.worker_config.served

    def masker(self, profile: str) -> Masker:
        return self._config_watcher.masker(profile)

    def backend(self, terminal: Terminal) -> Backend:
        private_paths = (*self._backend_context.private_paths, *self._config_watcher.paths())
        return backend_for(replace(self._backend_context, private_paths=private_paths), terminal)

    def backends_by_profile(self) -> dict[str, Backend]:
        """Return each served profile's backend, leaving out those that cannot be created."""
        backends = {}
        for name, settings in self.served().items():
            with suppress(BackendError):  # each call of that profile reports the error
                backends[name] = self.backend(settings.profile.terminal)
        return backends

    def reachable_places(self) -> dict[str, BackendGroup]:
        groups: dict[str, BackendGroup] = {}
        for backend in self.backends_by_profile().values():
            if place := self.get_place(destination_id(backend)):
                groups.setdefault(place, BackendGroup(backend, [])).terminals.append(backend.terminal)
        return groups

    def get_place(self, destination: str) -> str | None:
        return self._places_by_destination.get(destination)

    def record_place(self, backend: Backend, place: str) -> None:
        destination = destination_id(backend)
        if self.get_place(destination) != place:
            self._places_by_destination[destination] = place
            self.on_change()

    def probe(self) -> None:
        """Ask each backend whose place is unknown, in the background.

        Each gets its own thread, because a daemon that is down is slow to fail and must not delay the others.
        """
        for backend in self.backends_by_profile().values():
            destination = destination_id(backend)
            earlier = self._probes.get(destination)
            if destination not in self._places_by_destination and not (earlier and earlier.is_alive()):
                thread = threading.Thread(target=self._probe_one, args=(backend,), daemon=True)
                self._probes[destination] = thread
                thread.start()

    def wait_for_probes(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in list(self._probes.values()):
            thread.join(max(0, deadline - time.monotonic()))

    def _probe_one(self, backend: Backend) -> None:
        with suppress(BackendError):
            self.record_place(backend, place_id(backend))
