"""Reloads a worker's configuration when its files change."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hermes_tasks.config.loading import ConfigReader, ConfigSource
from hermes_tasks.config.worker_config import WorkerConfig, has_changed, load_worker_config
from hermes_tasks.execution.runtime_config import LoadedConfig, WorkerServices
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.errors import ConfigError

POLL_INTERVAL = 0.5
SETTLE_DELAY = 0.05
RETRY_INTERVAL = 5
logger = logging.getLogger(__name__)


class ConfigWatcher:
    """Holds the last valid configuration. A change that makes the files invalid is logged and ignored."""

    def __init__(
        self, config: ConfigSource, pool: ConfigSource, initial: WorkerConfig, services: WorkerServices
    ) -> None:
        self.loaded = LoadedConfig(initial, services)
        """The configuration as of the last check of the files. `current` checks them first."""
        self.on_reload: Callable[[], None] = lambda: None
        """Called after a reload, and before any call can use the new configuration."""
        self.reload_lock = threading.RLock()
        """Held during a reload. Hold it to read `loaded` and `masker` as one consistent state."""
        self._sources = config, pool
        self._services = services
        self._maskers = dict(self.loaded.maskers)
        self._files = initial.files

    def start(self) -> None:
        """Poll the files in a background thread, so that an idle worker also notices a change."""
        threading.Thread(target=self._poll, name="configuration", daemon=True).start()

    def current(self) -> LoadedConfig:
        """Return the configuration, after reloading it if a file has changed."""
        if has_changed(self._files):
            with self.reload_lock:
                if has_changed(self._files):
                    self._reload()
        return self.loaded

    def masker(self, profile: str) -> Masker:
        """Return a profile's masker. A removed profile keeps its last one, since its jobs may still run."""
        return self._maskers.get(profile) or Masker(self._services.secrets)

    def paths(self) -> list[Path]:
        """Return the files that the configuration is read from."""
        return [Path(path) for path in self._files]

    def _reload(self) -> None:
        time.sleep(SETTLE_DELAY)  # a half-written file may be a valid configuration too
        reader = ConfigReader()
        try:
            worker_config = load_worker_config(*self._sources, reader)
        except ConfigError as error:
            if not has_changed(reader.files):
                logger.error("The changed configuration is refused, and the old one stays.\n%s", error)
            self._files = {**{path: reader.track(path) for path in self._files}, **reader.files}
            return
        if has_changed(worker_config.files):  # written to again meanwhile, so the next check reloads it
            return
        self.loaded = LoadedConfig(worker_config, self._services)
        self._maskers |= self.loaded.maskers
        self.on_reload()
        # This comes last, so that other threads in `current` wait for the lock until the reload is complete.
        self._files = worker_config.files
        logger.info("The configuration is reloaded.")

    def _poll(self) -> None:
        while True:
            time.sleep(POLL_INTERVAL)
            try:
                self.current()
            except Exception:
                logger.exception("Following the configuration failed, and starts again")
                time.sleep(RETRY_INTERVAL)
