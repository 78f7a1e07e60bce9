"""Decides which `terminal` keys are part of an environment's fingerprint.

Changing such a key replaces the running environments. `builtin_backends.py` lists the keys of each backend.
"""

from typing import Any

from hermes_tasks.config.builtin_backends import BUILTIN_BACKENDS, COMMON_KEYS, SANDBOX_KEYS
from hermes_tasks.config.terminal import Terminal

LIVE_KEYS = frozenset(
    {
        # Read by each call.
        "timeout",
        "max_foreground_timeout",
        "daemon_term_grace_seconds",
        "session_overrides",
        "reattach_seconds",
        # Applied to running environments by `environments/lifetimes.py`, and to warm pools.
        "lifetime_seconds",
        "workspace_retention_seconds",
        "warm_pool",
        "ssh_key",
        "ssh_host_key_policy",
        # Read when the store is pruned.
        "snapshot_retention_seconds",
    }
)
"""The keys that are in no fingerprint, so a change applies to running environments."""


def fingerprint_inputs(terminal: Terminal) -> dict[str, Any]:
    """Return the settings that go into the fingerprint, in one form however they were written."""
    values, defaults = _effective_values(terminal), _effective_values(Terminal(backend=terminal.backend))
    # Leave out default values, so that a release which adds a key keeps the running environments.
    inputs = {
        key: value
        for key, value in values.items()
        if _affects_fingerprint(key, terminal) and value != defaults[key]
    }
    return inputs | {"backend": terminal.backend}


def live_values(terminal: Terminal) -> dict[str, Any]:
    """Return the settings that can change without replacing a running environment."""
    return {key: value for key, value in terminal if not _affects_fingerprint(key, terminal)}


def _affects_fingerprint(key: str, terminal: Terminal) -> bool:
    if key in LIVE_KEYS:
        return False
    builtin = BUILTIN_BACKENDS.get(terminal.backend)
    if builtin is None:  # another package's backend may read any key
        return key != "max_age_seconds"
    return key in COMMON_KEYS or key in builtin.keys or (terminal.is_sandboxed and key in SANDBOX_KEYS)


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
