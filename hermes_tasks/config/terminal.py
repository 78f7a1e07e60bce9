"""A profile's `terminal` section: where its commands run."""

import json
import shlex
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from hermes_tasks.common.text import shorten, suggest
from hermes_tasks.config import docker_args
from hermes_tasks.config.builtin_backends import BUILTIN_BACKENDS
from hermes_tasks.config.fields import (
    DAY,
    Amount,
    AsList,
    AsNumber,
    AsWord,
    LongSeconds,
    Seconds,
    Section,
    Variable,
)
from hermes_tasks.config.mounts import Mount, may_hold_socket

DEFAULT_IMAGE = "nikolaik/python-nodejs:python3.11-nodejs20"
MIN_PROCESSES = 16
# Keys of Hermes Agent that cannot be configured here, each with the value that matches what happens.
FIXED_KEYS = {
    "persistent_shell": "true",
    "docker_persist_across_processes": "true",
    "docker_orphan_reaper": "true",
    "auto_source_bashrc": "false",
    "home_mode": "auto",
    "modal_mode": "auto",
    "sandbox_dir": "",
}


@cache
def installed_backends() -> dict[str, EntryPoint]:
    """Return the entry points of other packages' backends. They cannot replace a built-in one."""
    found = entry_points(group="hermes_tasks.backends")
    return {point.name.lower(): point for point in found if point.name.lower() not in BUILTIN_BACKENDS}


def _validate_backend(name: str) -> str:
    name = {"apptainer": "singularity"}.get(name, name)
    if name not in BUILTIN_BACKENDS and name not in installed_backends():
        advice = suggest(name, [*BUILTIN_BACKENDS, *installed_backends()])
        raise ValueError(f"there is no backend '{shorten(name)}'. {advice}")
    return name


def _split_words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _validate_docker_args(arguments: list[str]) -> list[str]:
    docker_args.to_sdk_options(docker_args.parse_flags(arguments))
    return arguments


def _validate_process_limit(count: int) -> int:
    if 0 < count < MIN_PROCESSES:
        raise ValueError(f"it must be at least {MIN_PROCESSES}, or 0 for no limit")
    return count


def matches_fixed_value(key: str, value: object) -> bool:
    """Return whether `key` is one of `FIXED_KEYS`, and `value` asks for what happens anyway."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return key in FIXED_KEYS and (value is None or text.lower() in ("", FIXED_KEYS[key]))


BackendName = Annotated[str, AsWord, AfterValidator(_validate_backend)]
Mebibytes = Annotated[Amount, Field(lt=2**40)]
Override = Annotated[Literal["cwd", "image", "env"], AsWord]


class Terminal(Section):
    """Which backend runs a profile's commands, and with what settings.

    Each key must be listed in `fingerprint.LIVE_KEYS` or in `builtin_backends.py`.
    """

    backend: BackendName = "local"
    cwd: str | None = None
    python: str | None = None
    timeout: Seconds = 180
    max_foreground_timeout: Seconds = 600
    daemon_term_grace_seconds: Annotated[float, Field(ge=0, le=60)] = 2
    env_passthrough: Annotated[list[Variable], AsList] = []
    shell_init_files: Annotated[list[str], AsList] = []
    sudo_password: SecretStr | None = None
    session_overrides: Annotated[list[Override], AsList] = ["cwd", "image", "env"]

    reattach_seconds: Annotated[float, AsNumber, Field(ge=0, le=DAY / 2)] = 60
    lifetime_seconds: LongSeconds = 300
    warm_pool: Annotated[Amount, Field(le=256)] = 0
    max_age_seconds: LongSeconds = DAY
    workspace_retention_seconds: LongSeconds = 30 * DAY
    snapshot_retention_seconds: LongSeconds = 7 * DAY

    confine: bool | None = None
    """None selects the default sandbox, True the strict one, and False no sandbox."""
    confine_network: bool | None = None
    confine_paths: Annotated[list[str], AsList] = []

    ssh_host: str | None = None
    ssh_user: str | None = None
    ssh_port: Annotated[int, AsNumber, Field(gt=0, lt=65536)] | None = None
    ssh_key: str | None = None
    ssh_jump_host: str | None = None
    ssh_host_key_policy: Annotated[Literal["accept-new", "strict"], AsWord] = "accept-new"

    container_cpu: Annotated[float, AsNumber, Field(ge=0, le=4096)] = 1
    container_memory: Mebibytes = 5120
    container_disk: Mebibytes = 51200
    max_processes: Annotated[Amount, Field(le=4_000_000), AfterValidator(_validate_process_limit)] | None = (
        None
    )
    """Threads count too. The default is 256 on Docker and 1,024 elsewhere."""
    container_persistent: bool = True
    container_network: bool = True

    docker_image: str = DEFAULT_IMAGE
    docker_network: bool = True
    docker_gpus: Annotated[str, AfterValidator(docker_args.as_validator(docker_args.parse_gpus))] | None = (
        None
    )
    docker_user: str | None = None
    docker_run_as_host_user: bool = False
    docker_mount_cwd_to_workspace: bool = False
    docker_volumes: Annotated[
        list[Annotated[str, AfterValidator(docker_args.as_validator(docker_args.parse_volume))]], AsList
    ] = []
    docker_env: dict[Variable, str] = Field({}, repr=False)
    docker_forward_env: Annotated[list[Variable], AsList] = []
    docker_extra_args: Annotated[
        list[str], BeforeValidator(_split_words), AfterValidator(_validate_docker_args)
    ] = Field([], repr=False)

    singularity_image: str = f"docker://{DEFAULT_IMAGE}"
    modal_image: str = DEFAULT_IMAGE
    daytona_image: str = DEFAULT_IMAGE
    backend_options: dict[str, Any] = Field({}, repr=False)
    """The settings of another package's backend."""

    @model_validator(mode="before")
    @classmethod
    def _drop_fixed_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if not matches_fixed_value(key, value)}

    @classmethod
    def suggest_key(cls, key: str) -> str:
        if key in FIXED_KEYS:
            return "This setting of Hermes Agent is not supported."
        return super().suggest_key(key)

    @property
    def image_key(self) -> str | None:
        """The key that a session's `image` overrides, or None if the backend has no image."""
        key = f"{self.backend}_image"
        return key if key in type(self).model_fields else None

    @property
    def process_limit(self) -> int:
        if self.max_processes is None:
            return 256 if self.backend == "docker" else 1024
        return self.max_processes

    @property
    def docker_extra_options(self) -> dict[str, Any]:
        return docker_args.to_sdk_options(docker_args.parse_flags(self.docker_extra_args))

    @property
    def host_mounts(self) -> list[tuple[str, str]]:
        """The source and the target of each mount of a Docker container."""
        return [(mount.source, mount.target) for mount in self.docker_mounts]

    @property
    def docker_mounts(self) -> list[Mount]:
        extra = self.docker_extra_options
        volumes = [*map(docker_args.parse_volume, self.docker_volumes), *extra.get("volumes", [])]
        mounts = [*map(Mount.from_volume, volumes), *map(Mount.from_device, extra.get("devices", []))]
        if self.docker_mount_cwd_to_workspace and self.cwd:
            mounts.append(Mount(self.cwd, "/workspace", is_read_only=False))
        return mounts

    @property
    def is_sandboxed(self) -> bool:
        """Whether commands run on the worker's machine, in the default sandbox or the strict one."""
        return self.backend == "local" and self.confine is not False

    @property
    def sandbox_has_network(self) -> bool:
        """Unless `confine_network` is set, the default sandbox has a network and the strict one has none."""
        return not self.confine if self.confine_network is None else self.confine_network

    @property
    def is_isolated(self) -> bool:
        """Whether commands cannot change their host. Another package's backend never counts as isolated."""
        if self.backend == "local":
            return bool(self.confine) and not self.cwd and not any(map(may_hold_socket, self.confine_paths))
        if self.backend == "docker":
            return not any(mount.can_change_host for mount in self.docker_mounts)
        return self.backend in BUILTIN_BACKENDS and BUILTIN_BACKENDS[self.backend].is_isolated

    @property
    def has_network(self) -> bool:
        """Whether a container has a network. For the local sandbox, see `sandbox_has_network`."""
        return self.container_network and self.docker_network
