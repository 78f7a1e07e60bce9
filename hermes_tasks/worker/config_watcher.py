"""What a worker serves just now. It follows its files, and keeps the last version that was right."""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from hermes_tasks.backends.base import Backend, BackendContext, BackendError
from hermes_tasks.backends.registry import backend_for
from hermes_tasks.common.text import shorten
from hermes_tasks.config.loading import ConfigReader, ConfigSource
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.snapshot import ConfigSnapshot, has_changed, load_snapshot
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.places import BackendGroup, destination_id, place_id
from hermes_tasks.execution.observer import CallObserver
from hermes_tasks.execution.runtime_config import LoadedConfig, WorkerServices
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.errors import BrokerUnavailableError, ConfigError
from hermes_tasks.store.workers import ServedProfile, WorkerManifest

WATCH_SECONDS = 0.5
SETTLE_SECONDS = 0.05
RETRY_PLACES_SECONDS = 5
FIRST_LOCATION_SECONDS = 5
UNREACHED = "unreached"
logger = logging.getLogger(__name__)


class ConfigWatcher:
    def __init__(
        self,
        config: ConfigSource,
        pool: ConfigSource,
        first: ConfigSnapshot,
        services: WorkerServices,
        context: BackendContext,
    ) -> None:
        self._publish: Callable[[WorkerManifest], None] | None = None
        self._sources = config, pool
        self.services = services
        self.observer = CallObserver()
        self._context = context
        self._version = LoadedConfig(first, services)
        self._masks = dict(self._version.masks)
        self._files = first.files
        self._places: dict[str, str] = {}
        """By destination."""
        self._published: WorkerManifest | None = None
        self._lock = threading.RLock()
        self._locating: dict[str, threading.Thread] = {}
        self._locate()
        deadline = time.monotonic() + FIRST_LOCATION_SECONDS
        for thread in list(self._locating.values()):
            thread.join(max(0, deadline - time.monotonic()))

    def watch(self, publish: Callable[[WorkerManifest], None]) -> None:
        self._publish = publish
        self.services.library.on_change = self._announce
        threading.Thread(target=self._watch, name="configuration", daemon=True).start()

    def current(self) -> LoadedConfig:
        """Looks at the files each time, so that the very next call after a change has it."""
        if has_changed(self._files):
            with self._lock:
                if has_changed(self._files):
                    self._reload()
        return self._version

    def settings(self, profile: str) -> ProfileSettings:
        return self.current().settings(profile)

    def served(self) -> dict[str, ProfileSettings]:
        return self._version.snapshot.served

    def mask(self, profile: str) -> Masker:
        """For a profile that has been removed it is the last that it had, since its jobs may still run."""
        return self._masks.get(profile) or Masker(self.services.secrets)

    def backend(self, terminal: Terminal) -> Backend:
        private = (*self._context.private_paths, *map(Path, self._files))
        return backend_for(replace(self._context, private_paths=private), terminal)

    def reached(self) -> dict[str, BackendGroup]:
        reached: dict[str, BackendGroup] = {}
        for backend in self._backends().values():
            if place := self._places.get(destination_id(backend)):
                reached.setdefault(place, BackendGroup(backend, [])).terminals.append(backend.terminal)
        return reached

    def note(self, backend: Backend, place: str) -> None:
        if self._places.get(destination := destination_id(backend)) != place:
            self._places[destination] = place
            self._announce()

    def service(self) -> WorkerManifest:
        version, backends = self._version, self._backends()
        profiles = {}
        for name, settings in version.snapshot.served.items():
            destination = destination_id(backends[name]) if name in backends else UNREACHED
            place = self._places.get(destination, UNREACHED)
            profiles[name] = ServedProfile(
                backend=settings.profile.terminal.backend,
                destination=destination,
                place=place,
                workspace=_workspace_kind(backends.get(name)),
                limits=settings.profile.limits.model_dump_json(exclude_none=True),
            )
        offers = {name: offer.model_dump_json() for name, offer in version.offers.items()}
        return WorkerManifest(
            concurrency=version.snapshot.concurrency,
            profiles=profiles,
            tool_manifests=dict.fromkeys(version.snapshot.others, "") | offers,
            sources=json.dumps(
                [_masked(it, self.mask(it["profile"])) for it in self.services.library.status()]
            ),
        )

    def _backends(self) -> dict[str, Backend]:
        backends = {}
        for name, settings in self._version.snapshot.served.items():
            with suppress(BackendError):  # each of its calls is told why
                backends[name] = self.backend(settings.profile.terminal)
        return backends

    def _locate(self) -> None:
        """Each in a thread, since asking a daemon that is down takes long and must delay no other profile."""

        def ask(backend: Backend) -> None:
            with suppress(BackendError):
                self.note(backend, place_id(backend))

        for backend in self._backends().values():
            destination = destination_id(backend)
            earlier = self._locating.get(destination)
            if destination not in self._places and not (earlier and earlier.is_alive()):
                self._locating[destination] = threading.Thread(target=ask, args=(backend,), daemon=True)
                self._locating[destination].start()

    def _reload(self) -> None:
        time.sleep(SETTLE_SECONDS)  # the first half of a file may be a right configuration too
        reader = ConfigReader()
        try:
            snapshot = load_snapshot(*self._sources, reader)
        except ConfigError as error:
            if not has_changed(reader.files):
                logger.error("The changed configuration is refused, and the old one stays.\n%s", error)
            self._files = {**{path: reader.track(path) for path in self._files}, **reader.files}
            return
        if not has_changed(snapshot.files):
            self._version = LoadedConfig(snapshot, self.services)
            self._masks |= self._version.masks
            self._locate()
            self._announce()
            self._files = snapshot.files
            logger.info("The configuration is reloaded.")

    def _announce(self) -> None:
        with self._lock, suppress(BrokerUnavailableError):  # the watcher tries again
            if self._publish is not None and (service := self.service()) != self._published:
                self._publish(service)
                self._published = service

    def _watch(self) -> None:
        while True:
            try:
                self._announce()
                for _ in range(int(RETRY_PLACES_SECONDS / WATCH_SECONDS)):
                    time.sleep(WATCH_SECONDS)
                    self.current()
                self._locate()
            except Exception:
                logger.exception("Following the configuration failed, and starts again")
                time.sleep(RETRY_PLACES_SECONDS)


def _workspace_kind(backend: Backend | None) -> Literal["own", "borrowed", "none"]:
    if backend is None or not backend.persistent:
        return "none"
    return "own" if backend.borrowed_folder is None else "borrowed"


def _masked(source: dict[str, Any], mask: Masker) -> dict[str, Any]:
    return source | {"reason": source["reason"] and shorten(mask(source["reason"]), 1000)}
