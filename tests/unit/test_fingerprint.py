"""Which settings replace an environment."""

import pytest

from hermes_tasks.config.builtin_backends import BUILTIN_BACKENDS, COMMON_KEYS, SANDBOX_KEYS
from hermes_tasks.config.fingerprint import LIVE_KEYS
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.config.worker_config import load_worker_config
from support.sessions import profile

SSH = {"backend": "ssh", "ssh_host": "host"}
DOCKER = {"backend": "docker"}
LIVE = {
    "timeout": 181,
    "max_foreground_timeout": 601,
    "daemon_term_grace_seconds": 3,
    "session_overrides": [],
    "lifetime_seconds": 301,
    "workspace_retention_seconds": 5,
    "snapshot_retention_seconds": 5,
    "warm_pool": 1,
    "ssh_key": "/keys/new",
    "ssh_host_key_policy": "strict",
}


def fingerprint(**terminal):
    return load_worker_config({"profiles": profile(**terminal)}).served["default"].fingerprint


def test_every_key_is_classified_once():
    """A new key goes into `LIVE_KEYS`, or into the keys of the backends in `config/builtin_backends.py`."""
    own_keys = {key for backend in BUILTIN_BACKENDS.values() for key in backend.keys}
    classified = [*LIVE_KEYS, *COMMON_KEYS, *own_keys.union(SANDBOX_KEYS), "backend_options"]
    assert sorted(classified) == sorted(Terminal.model_fields)


@pytest.mark.parametrize("backend", BUILTIN_BACKENDS)
def test_live_keys_do_not_change_the_fingerprint(backend):
    base = SSH | {"backend": backend}
    assert fingerprint(**base | LIVE) == fingerprint(**base)


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"max_age_seconds": 5}),
        (
            {},
            {"docker_image": "other", "ssh_host": "other", "docker_env": {"A": "1"}, "docker_network": False},
        ),
        ({}, {"confine_network": True, "backend": "Local", "shell_init_files": []}),
        ({"confine": True}, {"confine_network": False}),
        ({"confine": False}, {"confine_network": False, "confine_paths": ["/opt"]}),
        ({"env_passthrough": ["A", "B"]}, {"env_passthrough": ["B", "A", "A"]}),
        (DOCKER, {"container_cpu": 1.0, "container_memory": "5120", "confine": True, "modal_image": "other"}),
        (DOCKER | {"docker_network": False}, {"docker_network": True, "container_network": False}),
        (DOCKER, {"max_processes": 256}),
        (SSH, {"container_persistent": False, "backend_options": {"a": 1}}),
    ],
)
def test_a_change_that_makes_the_same_environment_keeps_it(base, change):
    assert fingerprint(**base | change) == fingerprint(**base)


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, DOCKER),
        ({}, {"max_processes": 256}),
        ({}, {"container_disk": 256}),
        ({}, {"confine": True}),
        ({}, {"confine": False}),
        ({}, {"confine_network": False}),
        ({"confine": True}, {"confine_network": True}),
        ({}, {"confine_paths": ["/opt"]}),
        ({}, {"cwd": "/tmp"}),
        ({}, {"python": "python3.12"}),
        ({}, {"env_passthrough": ["A"]}),
        ({}, {"shell_init_files": ["/etc/rc"]}),
        ({}, {"sudo_password": "word"}),
        (DOCKER, {"docker_image": "other"}),
        (DOCKER, {"container_memory": 512}),
        (DOCKER, {"docker_env": {"A": "1"}}),
        ({"backend": "singularity"}, {"docker_network": False}),
        ({"backend": "modal"}, {"max_age_seconds": 5}),
        (SSH, {"ssh_user": "other"}),
    ],
)
def test_a_change_that_makes_another_environment_replaces_it(base, change):
    assert fingerprint(**base | change) != fingerprint(**base)
