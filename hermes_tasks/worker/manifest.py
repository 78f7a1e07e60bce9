"""Builds and publishes a worker's manifest: the profiles, places and tools that it serves.

The Lua scripts route calls by the manifests, and clients read tool definitions from them.
"""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from hermes_tasks.backends.base import Backend
from hermes_tasks.catalog.sources.manager import SourceManager
from hermes_tasks.common.text import shorten
from hermes_tasks.environments.places import destination_id
from hermes_tasks.execution.operations import list_recoverable
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.store.workers import UNREACHED, ServedProfile, WorkerManifest
from hermes_tasks.worker.config_watcher import ConfigWatcher
from hermes_tasks.worker.places import PlaceRegistry

REFRESH_INTERVAL = 5
logger = logging.getLogger(__name__)


class ManifestPublisher:
    """Publishes the worker's manifest again when its configuration, places, tool sources or store change."""

    def __init__(
        self,
        config_watcher: ConfigWatcher,
        places: PlaceRegistry,
        sources: SourceManager,
        worker_store: WorkerStore,
    ) -> None:
        self.list_saved_places: Callable[[], list[str]] = list
        """Returns the places for `WorkerManifest.saves_at`."""
        self._config_watcher = config_watcher
        self._places = places
        self._sources = sources
        self._worker_store = worker_store
        self._publish: Callable[[WorkerManifest], None] | None = None
        self._published: WorkerManifest | None = None

    def start(self, publish: Callable[[WorkerManifest], None]) -> None:
        """Begin publishing. A background thread retries failed publications and unreached places."""
        self._publish = publish
        self._places.on_change = self._sources.on_change = self.publish_if_changed
        self._worker_store.on_change = self.publish_if_changed
        threading.Thread(target=self._refresh, name="manifest", daemon=True).start()

    def publish_if_changed(self) -> None:
        with self._config_watcher.reload_lock, suppress(BrokerUnavailableError):  # `_refresh` tries again
            if self._publish is not None and (manifest := self.build()) != self._published:
                self._publish(manifest)
                self._published = manifest

    def build(self) -> WorkerManifest:
        config, backends = self._config_watcher.loaded, self._places.backends_by_profile()
        profiles = {}
        for name, settings in config.worker_config.served.items():
            destination = destination_id(backends[name]) if name in backends else UNREACHED
            profiles[name] = ServedProfile(
                backend=settings.profile.terminal.backend,
                destination=destination,
                place=self._places.get_place(destination) or UNREACHED,
                workspace=_workspace_kind(backends.get(name)),
                limits=settings.profile.limits.model_dump_json(exclude_none=True),
                reattach_seconds=settings.profile.terminal.reattach_seconds,
            )
        tool_manifests = {name: it.model_dump_json() for name, it in config.tool_manifests.items()}
        return WorkerManifest(
            concurrency=config.worker_config.concurrency,
            profiles=profiles,
            tool_manifests=dict.fromkeys(config.worker_config.others, "") | tool_manifests,
            recoverable=" ".join(list_recoverable()),
            sources=json.dumps([self._mask_reason(status) for status in self._sources.status()]),
            store=self._worker_store.id or "",
            saves_at=" ".join(self.list_saved_places()),
            shares_store=self._worker_store.is_shared,
        )

    def _mask_reason(self, status: dict[str, Any]) -> dict[str, Any]:
        """Mask the reason why a tool source is down, which may quote the source's output."""
        if not status["reason"]:
            return status
        mask = self._config_watcher.masker(status["profile"])
        return status | {"reason": shorten(mask(status["reason"]), 1000)}

    def _refresh(self) -> None:
        while True:
            try:
                self.publish_if_changed()
                time.sleep(REFRESH_INTERVAL)
                self._places.probe()
            except Exception:
                logger.exception("Publishing the worker's manifest failed, and is tried again")
                time.sleep(REFRESH_INTERVAL)


def _workspace_kind(backend: Backend | None) -> Literal["own", "borrowed", "none"]:
    if backend is None or not backend.persistent:
        return "none"
    return "own" if backend.borrowed_folder is None else "borrowed"
