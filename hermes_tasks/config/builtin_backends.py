"""The table of built-in backends.

It is in this package because a configuration is validated without importing any backend or its SDK.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltinBackend:
    """What the configuration needs to know about a built-in backend."""

    class_path: str
    """The backend's class, as `module:name`. It is imported on first use."""
    keys: tuple[str, ...]
    """The `terminal` keys whose change requires a new environment, apart from `COMMON_KEYS`.

    They are part of the fingerprint. A key that only affects connecting, such as `ssh_key`, is not listed.
    """
    is_isolated: bool = False
    """Whether a command can never change the host, whatever the settings. See `Terminal.is_isolated`."""


COMMON_KEYS = ("backend", "cwd", "python", "env_passthrough", "shell_init_files", "sudo_password")
"""The keys that are part of every backend's fingerprint."""
SANDBOX_KEYS = ("confine_network", "confine_paths", "container_memory", "container_disk", "max_processes")
"""The keys that the local backend also reads when it uses a sandbox."""
_CONTAINER_KEYS = ("container_memory", "container_persistent", "container_network", "docker_network")

BUILTIN_BACKENDS = {
    "local": BuiltinBackend("hermes_tasks.backends.local:LocalBackend", keys=("confine",)),
    "docker": BuiltinBackend(
        "hermes_tasks.backends.docker:DockerBackend",
        keys=(
            *_CONTAINER_KEYS,
            "container_cpu",
            "container_disk",
            "max_processes",
            "docker_image",
            "docker_gpus",
            "docker_user",
            "docker_run_as_host_user",
            "docker_mount_cwd_to_workspace",
            "docker_volumes",
            "docker_env",
            "docker_forward_env",
            "docker_extra_args",
        ),
    ),
    "ssh": BuiltinBackend(
        "hermes_tasks.backends.ssh:SshBackend", keys=("ssh_host", "ssh_user", "ssh_port", "ssh_jump_host")
    ),
    "singularity": BuiltinBackend(
        "hermes_tasks.backends.singularity:SingularityBackend",
        keys=(*_CONTAINER_KEYS, "container_disk", "max_processes", "singularity_image"),
        is_isolated=True,
    ),
    "modal": BuiltinBackend(
        "hermes_tasks.backends.modal:ModalBackend",
        # `max_age_seconds` sets the sandbox's timeout, which cannot be changed after the start.
        keys=(*_CONTAINER_KEYS, "container_cpu", "max_age_seconds", "modal_image"),
        is_isolated=True,
    ),
    "daytona": BuiltinBackend(
        "hermes_tasks.backends.daytona:DaytonaBackend",
        keys=(*_CONTAINER_KEYS, "container_cpu", "container_disk", "daytona_image"),
        is_isolated=True,
    ),
}
"""By the name in `terminal.backend`. A backend that needs a library has an extra of the same name."""
