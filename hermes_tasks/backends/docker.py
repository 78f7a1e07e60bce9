"""The Docker backend: a container for each environment, and a volume for each persistent workspace."""

import logging
import math
import posixpath
import re
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from docker.errors import APIError, ImageNotFound, NotFound

from hermes_tasks.backends import bundle, docker_git, guest_sources
from hermes_tasks.backends.base import NEEDS_PYTHON, BackendError, Spec
from hermes_tasks.backends.container import LABEL_PREFIX, ContainerBackend, workspace_names
from hermes_tasks.backends.docker_daemon import (
    daemon_identity,
    docker_client,
    identity_labels,
    single_use_client,
    uses_containerd_store,
)
from hermes_tasks.backends.docker_exec import DockerExec
from hermes_tasks.backends.docker_options import (
    container_options,
    guest_limits,
    reader_options,
    workspace_mount_source,
)
from hermes_tasks.backends.remote import WALK_TIMEOUT, Duplex, ProxyExitedError, get_last_modified
from hermes_tasks.common.threads import run_in_thread

REMOVAL_TIMEOUT = 30
EVENT_TIMEOUT = 2
_TEMPORARY_LABEL = f"{LABEL_PREFIX}.temporary-on"
"""On the container of a temporary guest, this label names the volume that it reads."""
_FILES_IN_LABEL = f"{LABEL_PREFIX}.files-in"
"""On an empty volume that has a session's name, this label names the volume that holds the files."""
# A new volume belongs to root. In a container that runs as another user, root is not allowed to chown it.
_OPEN_WORKSPACE = "os.chmod('/workspace', 0o777)"
_KEPT_FOLDER = re.compile(r"/home/[^/]+|.*/(workspaces|homes)/([^/]+/)?[0-9a-f]{32}")
"""Matches the paths that other backends give to a workspace or a home folder."""
logger = logging.getLogger(__name__)


class DockerBackend(ContainerBackend):
    """Runs each environment in a container of a Docker or Podman daemon."""

    _can_limit_disk = True
    """True until the daemon reports that its storage driver cannot limit a container's disk."""

    @property
    def borrowed_folder(self) -> str | None:
        return workspace_mount_source(self.terminal)

    @property
    def cwd(self) -> str | None:
        return None if self.terminal.docker_mount_cwd_to_workspace else self.terminal.cwd

    @property
    def persistent(self) -> bool:
        return self.borrowed_folder is not None or super().persistent

    def place(self) -> str:
        with docker_client() as client:
            return daemon_identity(client)

    def create(self, spec: Spec) -> socket.socket:
        with docker_client() as client:
            is_new = not client.api.volumes(filters={"name": self._volume_name(spec.workspace)})["Volumes"]
        if is_new and spec.is_temporary:
            raise BackendError(f"The workspace {spec.workspace} does not exist")
        if is_new:  # Docker fills it with what the image has in /workspace
            spec = replace(spec, new_parts=["workspace"])
        if docker_git.VARIABLE in spec.variables:  # the profile's value would replace the container's
            spec = replace(
                spec, variables={**spec.variables, **docker_git.safe_directory_variable(spec.variables)}
            )
        try:
            return super().create(spec)
        except Exception:
            if is_new:  # the volume is empty, since nothing has run in it
                with suppress(BackendError):
                    self.destroy(spec.id)
                    self.remove_workspace(spec.workspace)
            raise

    def guest_settings(self, spec: Spec) -> dict[str, Any]:
        if spec.is_temporary:
            return super().guest_settings(spec)
        settings = {"limits": guest_limits(self.terminal), "host_folders": self._mount_targets}
        return super().guest_settings(spec) | settings

    @property
    def _mount_targets(self) -> list[str]:
        return [posixpath.normpath(target) for _, target in self.terminal.host_mounts]

    can_adopt = True

    def adopt(self, warm_id: str, workspace: str) -> bool:
        """Create an empty volume with the session's name that points at the warm environment's volume.

        Docker cannot rename a volume.
        """
        labels = {
            f"{LABEL_PREFIX}.namespace": self.context.namespace,
            _FILES_IN_LABEL: self._volume_name(warm_id),
        }
        with docker_client() as client:  # if the name exists, Docker returns that volume unchanged
            volume = client.api.create_volume(self._volume_name(workspace), labels=labels)
        return _resolve_volume(volume) == labels[_FILES_IN_LABEL]

    def start(self, spec: Spec, argv: list[str]) -> None:
        with docker_client() as client:
            volume = self._volume_with_files(client, spec.workspace) if self.persistent else None
            labels = self.labels(spec) | identity_labels(client)
            if volume and spec.is_temporary:
                options = reader_options(self.terminal, volume)
                options["labels"] = labels | {_TEMPORARY_LABEL: volume}
                _ensure_image(client, options, spec.progress)
                client.containers.create(**options, name=_container_name(spec.id), entrypoint=argv).start()
                return
            options = container_options(self.terminal, labels, volume)
            image = _ensure_image(client, options, spec.progress)
            image_variables = dict(
                it.partition("=")[::2] for it in (image.get("Config") or {}).get("Env") or []
            )
            options["environment"] |= docker_git.safe_directory_variable(image_variables)
            has_volume = any(mount["Type"] == "volume" for mount in options["mounts"])
            if volume and has_volume:  # Podman drops the labels of a volume that it makes for a mount
                client.api.create_volume(volume, labels=labels)
            container = self._create_container(
                client, {**options, "name": _container_name(spec.id), "entrypoint": argv}
            )
            try:
                container.start()
            except APIError as error:
                if "exec" in (explanation := str(error.explanation)) and self.python in explanation:
                    raise BackendError(f"{NEEDS_PYTHON}. Docker said: {explanation}") from None
                raise
            self._prepare_as_root(container, has_volume)

    def _prepare_as_root(self, container: Any, has_volume: bool) -> None:
        """Let the container's user write to the workspace, and use git on files that another user owns."""
        is_root = container.attrs["Config"]["User"].partition(":")[0] in ("", "0", "root")
        targets = set(self._mount_targets)
        steps = [_OPEN_WORKSPACE] if has_volume and not is_root else []
        if (targets or not is_root) and not targets & {
            "/etc",
            docker_git.SYSTEM_FILE,
        }:  # if mounted, it is the host's file
            steps.append(docker_git.WRITE_SYSTEM_FILE)
        if steps:
            code = "\n".join(["import contextlib, os", *steps])
            with suppress(APIError):  # the container has stopped, and the next step reports why
                container.exec_run(bundle.python_command(self.python, code), user="0")

    def execute(self, environment: str, argv: list[str]) -> Duplex | None:
        with single_use_client() as client:
            try:
                command = client.api.exec_create(_container_name(environment), argv, stdin=True, workdir="/")
                return DockerExec(client.api.exec_start(command, socket=True))
            except APIError as error:
                # The status proves nothing. A container that stops between the two requests can cause any
                # error, a paused one causes 409, and a gateway that has lost its daemon may send 404.
                if "is not running" in str(error.explanation) or not _is_alive(client, environment):
                    return None
                raise ProxyExitedError(f"Docker said: {error.explanation}") from error

    def link_folders(self, environment: str, links: Mapping[str, str]) -> None:
        """Make those links as root that have a known name. Another could have root run the user's code."""
        mounts = tuple(posixpath.join(it, "") for it in self._mount_targets)
        steps = [
            f"make_link('/', {path!a}, {target!a})"
            for path, target in links.items()
            if _KEPT_FOLDER.fullmatch(path) and not f"{path}/".startswith(mounts)
        ]
        if steps:
            code = "\n".join([guest_sources.get_sources()["protocol.folder_links"], *steps])
            with docker_client() as client:
                container = client.containers.get(_container_name(environment))
                container.exec_run(bundle.python_command(self.python, code), user="0", workdir="/")

    def destroy(self, environment: str) -> None:
        with docker_client() as client, suppress(NotFound):
            try:
                client.api.remove_container(_container_name(environment), v=True, force=True)
            except APIError as error:
                if error.status_code != 409:  # 409 means that the container is already being removed
                    raise
                client.api.wait(_container_name(environment), timeout=REMOVAL_TIMEOUT, condition="removed")

    def ran_out_of_memory(self, environment: str) -> bool:
        """Search the daemon's recent events, since the container has already removed itself."""
        with suppress(BackendError, TimeoutError):
            answer = run_in_thread("docker-events", lambda: _was_oom_killed(environment))
            return answer.result(EVENT_TIMEOUT + 1)
        return False

    def environments(self) -> list[str]:
        with docker_client() as client:
            found = client.api.containers(all=True, filters=self._namespace_filter)
        # Check the name too, because a container made from a `docker commit` of ours inherits the labels.
        pairs = ((it["Labels"].get(f"{LABEL_PREFIX}.environment", ""), it["Names"]) for it in found)
        return [environment for environment, names in pairs if f"/{_container_name(environment)}" in names]

    def workspaces(self) -> list[str]:
        prefix = self._volume_name("")
        with docker_client() as client:
            # Filter by name, because a volume that Podman created for a mount has no labels.
            volumes = client.api.volumes(filters={"name": prefix})["Volumes"] or []
        adopted = {_resolve_volume(it) for it in volumes if _resolve_volume(it) != it["Name"]}
        names = (it["Name"] for it in volumes if it["Name"] not in adopted)
        return workspace_names(names, prefix)

    def workspace_modified(self, workspace: str) -> float | None:
        """Read the volume from a temporary container, which exits by itself if this worker dies."""
        reader, deadline = secrets.token_hex(16), time.monotonic() + WALK_TIMEOUT

        def limit_pull(message: str) -> None:
            if time.monotonic() > deadline:
                raise BackendError(f"The workspace could not be read in time. {message}")

        with docker_client() as client:
            try:
                volume = client.api.inspect_volume(self._volume_with_files(client, workspace))["Name"]
            except NotFound:
                return 0
            options = reader_options(self.terminal, volume)
            _ensure_image(client, options, limit_pull)
            argv = bundle.python_command(self.python, f"import time; time.sleep({WALK_TIMEOUT})")
            container = client.containers.create(**options, name=_container_name(reader), entrypoint=argv)
            try:
                container.start()
                return get_last_modified(self._executor_for(reader), self.python, bundle.CONTAINER_WORKSPACE)
            finally:
                self.destroy(reader)

    def remove_workspace(self, workspace: str) -> None:
        with docker_client() as client:
            volumes = [self._volume_with_files(client, workspace), self._volume_name(workspace)]
            # Docker refuses to remove a volume that a container uses.
            for it in client.api.containers(all=True, filters={"label": f"{_TEMPORARY_LABEL}={volumes[0]}"}):
                self.destroy(it["Labels"][f"{LABEL_PREFIX}.environment"])
            for volume in dict.fromkeys(volumes):
                with suppress(NotFound):
                    client.api.remove_volume(volume)

    def _volume_with_files(self, client: Any, workspace: str) -> str:
        with suppress(NotFound):
            return _resolve_volume(client.api.inspect_volume(self._volume_name(workspace)))
        return self._volume_name(workspace)

    @property
    def _namespace_filter(self) -> dict[str, str]:
        return {"label": f"{LABEL_PREFIX}.namespace={self.context.namespace}"}

    def _volume_name(self, workspace: str) -> str:
        return f"hermes-tasks-{self.context.namespace}-{workspace}"

    def _create_container(self, client: Any, options: dict[str, Any]) -> Any:
        """Create a container, with a limit on its disk if the storage driver supports one."""
        if self.terminal.container_disk and DockerBackend._can_limit_disk:
            if uses_containerd_store(client):  # that store accepts the option but ignores it
                cause = "Docker's containerd image store cannot limit a container's disk."
            else:
                try:
                    size = f"{self.terminal.container_disk}M"
                    return client.containers.create(**options, storage_opt={"size": size})
                except APIError as error:
                    if "storage" not in str(error.explanation).lower():
                        raise
                    cause = f"Docker said: {error.explanation}"
            DockerBackend._can_limit_disk = False
            logger.info("container_disk is enforced only by polling. %s", cause)
        return client.containers.create(**options)


def _resolve_volume(volume: dict[str, Any]) -> str:
    """Return the name of the volume that holds the files: this one, or the one that it points at."""
    return str((volume["Labels"] or {}).get(_FILES_IN_LABEL, volume["Name"]))


def _container_name(environment: str) -> str:
    return f"hermes-tasks-{environment}"


def _is_alive(client: Any, environment: str) -> bool:
    found = client.api.containers(all=True, filters={"name": _container_name(environment)})
    return any(it["State"] in ("running", "paused") for it in found)


def _was_oom_killed(environment: str) -> bool:
    wanted = {"container": _container_name(environment), "event": ["oom", "die"]}
    times = {"oom": -math.inf, "die": math.inf}
    with docker_client() as client:
        with suppress(NotFound):
            client.api.wait(_container_name(environment), timeout=EVENT_TIMEOUT)
        # The two events come in either order, and may be a little late.
        for event in client.api.events(
            since=1, until=f"{time.time() + 0.5:.9f}", filters=wanted, decode=True
        ):
            times[event["Action"]] = event["timeNano"] / 1e9
            if event["Actor"]["Attributes"].get("exitCode", "137") != "137":
                return False
            if times["die"] - times["oom"] < EVENT_TIMEOUT:  # an earlier kill hit only a command
                return True
    return False


def _ensure_image(client: Any, options: dict[str, Any], progress: Callable[[str], None]) -> dict[str, Any]:
    """Pull a container's image if it is missing, and return the daemon's description of it."""
    image, platform = options["image"], options.get("platform")
    with suppress(ImageNotFound):
        return dict(client.api.inspect_image(image))
    progress(f"Pulling the image {image}")
    client.api.reload_config()  # a registry's login may have been renewed since the client read it
    sizes: dict[str, int] = {}

    def pull() -> None:
        for step in client.api.pull(image, platform=platform, stream=True, decode=True):
            if "error" in step:
                raise BackendError(f"The image {image} could not be pulled: {step['error']}")
            if step.get("status") == "Downloading":
                sizes[step["id"]] = step["progressDetail"].get("current", 0)

    # Pull in a thread, so that the session can be closed while the registry is unresponsive.
    pulled = run_in_thread("image-pull", pull)
    while not wait([pulled], timeout=1).done:
        progress(f"Pulling the image {image}: {sum(list(sizes.values())) >> 20} MiB so far")
    pulled.result()
    progress(f"Pulled the image {image}")
    return dict(client.api.inspect_image(image))
