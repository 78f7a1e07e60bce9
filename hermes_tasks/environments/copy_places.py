"""The places at which a worker looks after copies: those that it serves, and those that it has served."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from hermes_tasks.backends.base import Backend, BackendError
from hermes_tasks.backends.subprocess_backend import SubprocessBackend
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.places import BackendGroup, BackendProvider, place_id
from hermes_tasks.snapshots.health import WorkerStore

LOW_DISK_SHARE = 0.1
LOW_DISK_BYTES = 10 * 1024**3
"""A disk is low when what is free is less than both this and `LOW_DISK_SHARE` of its size."""
PROBE_TIMEOUT = 5


@dataclass(frozen=True)
class CopyPlace:
    """A place that may hold copies."""

    id: str
    group: BackendGroup
    is_served: bool
    """Whether one of this worker's profiles leads there now."""

    @property
    def backend(self) -> Backend:
        return self.group.backend

    @property
    def is_state_folder(self) -> bool:
        return isinstance(self.backend, SubprocessBackend)

    @property
    def is_docker(self) -> bool:
        return self.backend.terminal.backend == "docker"

    @property
    def is_cache(self) -> bool:
        """Whether idle copies are evicted from it. An SSH host or a cloud keeps its copies."""
        return self.is_state_folder or self.is_docker

    @property
    def is_on_this_machine(self) -> bool:
        if not self.is_docker:
            return self.is_state_folder
        from hermes_tasks.backends import docker_daemon  # the SDK is slow to import

        return docker_daemon.is_on_this_machine()

    def is_disk_low(self) -> bool:
        """Return whether the disk that holds the copies is nearly full, as far as the worker can see."""
        if not self.is_on_this_machine:
            return False
        # A worker in a container cannot see the daemon's folder, but its own volume is on that disk.
        folders = [self.backend.context.state.path]
        if self.is_docker:
            from hermes_tasks.backends import docker_daemon

            folders.insert(0, Path(docker_daemon.find_data_folder()))
        for folder in folders:
            with suppress(OSError):
                usage = shutil.disk_usage(folder)
                return usage.free < min(LOW_DISK_BYTES, LOW_DISK_SHARE * usage.total)
        return False


class CopyPlaces:
    """Remembers a place after its profiles have moved, since unsaved copies may be left there.

    The state folder always counts, and a Docker daemon is remembered across restarts.
    """

    def __init__(self, provider: BackendProvider, worker_store: WorkerStore) -> None:
        self._provider = provider
        self._worker_store = worker_store
        self._groups: dict[str, BackendGroup] = {}
        self._has_recorded_docker = False
        self.namespace = provider.backend(Terminal()).context.namespace
        """The one that names the worker's workspaces."""
        self._remember(Terminal())
        self._recall_docker()

    def list_profiles(self, place: CopyPlace) -> list[str]:
        """Return the profiles that this worker serves at a place."""
        terminals = place.group.terminals if place.is_served else []
        return [name for name, it in self._provider.served().items() if it.profile.terminal in terminals]

    def find_all(self) -> list[CopyPlace]:
        served = self._provider.reachable_places()
        self._groups = groups = self._groups | served
        places = [CopyPlace(place, group, place in served) for place, group in groups.items()]
        for place in places:
            if place.is_docker and not self._has_recorded_docker:
                self._record_docker(place.backend.terminal)
        return places

    def find_ids(self) -> list[str]:
        return [it.id for it in self.find_all()]

    def is_docker_unreached(self) -> bool:
        """Return whether a profile uses a daemon on this machine that has answered only before a restart."""
        if not self._serves_docker or any(it.is_docker for it in self.find_all()):
            return False
        from hermes_tasks.backends import docker_daemon

        return self._docker_file.exists() and docker_daemon.is_on_this_machine()

    @property
    def _serves_docker(self) -> bool:
        return any(it.profile.terminal.backend == "docker" for it in self._provider.served().values())

    def _remember(self, terminal: Terminal) -> None:
        backend = self._provider.backend(terminal)
        self._groups = {place_id(backend): BackendGroup(backend, [terminal])} | self._groups

    def _record_docker(self, terminal: Terminal) -> None:
        """Store what is needed to read a volume. No other setting is stored, since it may hold a secret."""
        self._has_recorded_docker = True
        with suppress(OSError):
            text = terminal.model_dump_json(include={"backend", "docker_image", "python"})
            self._docker_file.write_text(text, encoding="utf-8")

    def _recall_docker(self) -> None:
        if self._worker_store.is_shared and not self._serves_docker:
            with suppress(OSError, ValidationError, BackendError):  # a timeout is an OSError
                terminal = Terminal.model_validate_json(self._docker_file.read_bytes())
                run_in_thread("probe", lambda: self._remember(terminal)).result(PROBE_TIMEOUT)

    @property
    def _docker_file(self) -> Path:
        return self._worker_store.state.folder("store-cache") / f"docker-{self.namespace}.json"
