"""Which `terminal` keys shape an environment, so that changing one replaces it, and which do not."""

from typing import Any

from hermes_tasks.config.terminal import BUILTIN_BACKENDS, Terminal

_CONTAINERS = ("docker", "singularity", "modal", "daytona")

LIVE_KEYS = frozenset(
    {
        # Read by each call.
        "timeout",
        "max_foreground_timeout",
        "daemon_term_grace_seconds",
        "session_overrides",
        # Applied to running environments by `environments/lifetimes.py`, and to warm pools.
        "lifetime_seconds",
        "workspace_retention_seconds",
        "warm_pool",
        "ssh_key",
        "ssh_host_key_policy",
    }
)
"""The keys that shape no environment."""

FINGERPRINT_KEYS: dict[str, tuple[str, ...]] = {
    "backend": BUILTIN_BACKENDS,
    "cwd": BUILTIN_BACKENDS,
    "python": BUILTIN_BACKENDS,
    "env_passthrough": BUILTIN_BACKENDS,
    "shell_init_files": BUILTIN_BACKENDS,
    "sudo_password": BUILTIN_BACKENDS,
    "max_age_seconds": ("modal",),  # a sandbox's timeout is fixed when it starts
    "confine": ("local",),
    "confine_network": ("sandbox",),
    "confine_paths": ("sandbox",),
    "ssh_host": ("ssh",),
    "ssh_user": ("ssh",),
    "ssh_port": ("ssh",),
    "ssh_jump_host": ("ssh",),
    "container_cpu": ("docker", "modal", "daytona"),
    "container_memory": (*_CONTAINERS, "sandbox"),
    "container_disk": ("docker", "singularity", "daytona", "sandbox"),
    "max_processes": ("docker", "singularity", "sandbox"),
    "container_persistent": _CONTAINERS,
    "container_network": _CONTAINERS,
    "docker_network": _CONTAINERS,
    "docker_image": ("docker",),
    "docker_gpus": ("docker",),
    "docker_user": ("docker",),
    "docker_run_as_host_user": ("docker",),
    "docker_mount_cwd_to_workspace": ("docker",),
    "docker_volumes": ("docker",),
    "docker_env": ("docker",),
    "docker_forward_env": ("docker",),
    "docker_extra_args": ("docker",),
    "singularity_image": ("singularity",),
    "modal_image": ("modal",),
    "daytona_image": ("daytona",),
    "backend_options": (),
}
"""The other keys, each with the built-in backends that it shapes. `sandbox` is `local` when it is sandboxed.

Another package's backend may read any of them.
"""


def fingerprint_inputs(terminal: Terminal) -> dict[str, Any]:
    """Returns the settings that shape an environment, in one form however they were written."""
    values, defaults = _effective_values(terminal), _effective_values(Terminal(backend=terminal.backend))
    # Without the defaults, so that a release that adds a key keeps the environments that are running.
    shape = {
        key: value
        for key, value in values.items()
        if _affects_fingerprint(key, terminal) and value != defaults[key]
    }
    return shape | {"backend": terminal.backend}


def live_values(terminal: Terminal) -> dict[str, Any]:
    """Returns the settings that can change under a running environment."""
    return {key: value for key, value in terminal if not _affects_fingerprint(key, terminal)}


def _affects_fingerprint(key: str, terminal: Terminal) -> bool:
    if key in LIVE_KEYS:
        return False
    if terminal.backend not in BUILTIN_BACKENDS:
        return key != "max_age_seconds"
    kinds = FINGERPRINT_KEYS.get(key, BUILTIN_BACKENDS)
    return terminal.backend in kinds or (terminal.is_sandboxed and "sandbox" in kinds)


def _effective_values(terminal: Terminal) -> dict[str, Any]:
    values = {key: float(value) if type(value) is int else value for key, value in terminal}
    return values | {
        "sudo_password": terminal.sudo_password and terminal.sudo_password.get_secret_value(),
        "env_passthrough": sorted(set(terminal.env_passthrough)),
        "docker_forward_env": sorted(set(terminal.docker_forward_env)),
        "max_processes": terminal.process_limit,
        "confine_network": terminal.sandbox_has_network,
        "container_network": terminal.has_network,
        "docker_network": terminal.has_network,
    }
