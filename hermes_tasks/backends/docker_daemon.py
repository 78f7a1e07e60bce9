"""The connection to the Docker daemon, and the identity that tells one daemon from another.

Docker reports a stable id. Podman makes up a new one for each request, so there the identity is kept in a
label of an empty marker volume.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
import requests
from docker.constants import DEFAULT_DOCKER_API_VERSION, MINIMUM_DOCKER_API_VERSION
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, NotFound

from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.container import LABEL_PREFIX
from hermes_tasks.backends.retrying import with_retries

CONNECT_TIMEOUT = 5
REQUEST_TIMEOUT = 120
CONNECTION_POOL_SIZE = 4
MARKER = f"{LABEL_PREFIX}.daemon"
"""The name of the marker volume, and of the label that holds the daemon's identity."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CONNECTION_ERRORS = (DockerException, requests.RequestException)


@contextmanager
def docker_client() -> Iterator[Any]:
    """Yield a client whose daemon has just answered a ping, and turn its errors into `BackendError`."""
    with _translate_errors():
        yield _connect(_client)


@contextmanager
def single_use_client() -> Iterator[Any]:
    """Like `docker_client`, but with a new connection, because a pooled one may have stalled unnoticed."""
    with _translate_errors():
        version = with_retries(_client, _CONNECTION_ERRORS, attempts=3).api.api_version
        with closing(_new_client(version)) as client:
            yield _connect(lambda: client)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise BackendError(f"Docker said: {error.explanation}") from error
    except (DockerException, OSError) as error:
        raise BackendError(f"Docker cannot be reached. Check DOCKER_HOST on the worker ({error})") from error


def daemon_identity(client: Any) -> str:
    """Return a string that stays the same for as long as the daemon keeps its volumes."""
    if _has_stable_id(client):
        info = client.info()
    else:
        info = _cached_info(client) | {"ID": _identity_from_marker(client)}
    return f"{info['ID']} {info['DockerRootDir']}"  # daemons on one host can share an id


def identity_labels(client: Any) -> dict[str, str]:
    """Return the labels for a new volume from which a pruned marker volume can be restored."""
    return {} if _has_stable_id(client) else {MARKER: _identity_from_marker(client)}


def is_on_this_machine() -> bool:
    """Return whether the daemon is reached through a Unix socket or on loopback."""
    address = urlsplit(_address())
    return not address.scheme or "unix" in address.scheme or address.hostname in _LOOPBACK


def find_data_folder() -> str:
    """Return the folder in which the daemon keeps its volumes, as the daemon sees it."""
    with docker_client() as client:
        return str(_cached_info(client)["DockerRootDir"])


def uses_containerd_store(client: Any) -> bool:
    return ["driver-type", "io.containerd.snapshotter.v1"] in (_cached_info(client).get("DriverStatus") or [])


@cache
def _client() -> Any:
    # Take the API version from a ping. The SDK would ask for /version, which takes Podman seconds.
    with closing(_new_client(MINIMUM_DOCKER_API_VERSION)) as probe:
        return _new_client(_ping(probe).headers.get("Api-Version", DEFAULT_DOCKER_API_VERSION))


def _new_client(version: str) -> Any:
    if _address().startswith("ssh://"):
        from hermes_tasks.backends.docker_ssh import client_over_ssh  # paramiko is slow to import

        return client_over_ssh(_address(), version, REQUEST_TIMEOUT, CONNECTION_POOL_SIZE)
    return docker.from_env(version=version, timeout=REQUEST_TIMEOUT, max_pool_size=CONNECTION_POOL_SIZE)


def _address() -> str:
    return os.environ.get("DOCKER_HOST") or str(ContextAPI.kwargs_from_context().get("base_url", ""))


def _ping(client: Any) -> Any:
    return client.api.get(f"{client.api.base_url}/_ping", timeout=CONNECT_TIMEOUT)


def _connect(get_client: Callable[[], Any]) -> Any:
    def attempt() -> Any:
        client = get_client()
        try:
            _ping(client)
        except requests.Timeout:
            client.close()  # its other pooled connections have probably stalled too, and it opens new ones
            raise
        return client

    return with_retries(attempt, _CONNECTION_ERRORS, attempts=3)


@cache
def _cached_info(client: Any) -> dict[str, Any]:
    return dict(client.info())


@cache
def _has_stable_id(client: Any) -> bool:
    return bool(_cached_info(client)["ID"] == client.info()["ID"])


def _identity_from_marker(client: Any) -> str:
    """Return the identity in the marker volume, and create that volume if it is missing."""
    with suppress(NotFound):
        return _marker_label(client.api.inspect_volume(MARKER))
    marked = client.api.volumes(filters={"label": MARKER})["Volumes"]
    name = min(map(_marker_label, marked)) if marked else _derive_identity(_cached_info(client))
    try:
        # If the name exists, the daemon returns that volume, so the first worker wins a race.
        return _marker_label(client.api.create_volume(MARKER, labels={MARKER: name}))
    except APIError as error:
        if "exists" not in str(error.explanation):
            raise
        return _marker_label(client.api.inspect_volume(MARKER))


def _marker_label(volume: dict[str, Any]) -> str:
    return str(volume["Labels"][MARKER])


def _derive_identity(info: dict[str, Any]) -> str:
    """Derive an identity that comes out the same again after every volume has been pruned."""
    address = urlsplit(_address())
    # The daemon's host name is not enough, because many machines keep their distribution's default.
    machine = address.hostname if address.scheme in ("ssh", "tcp", "http", "https") else None
    if machine in (None, "localhost", "127.0.0.1", "::1"):
        machine = _machine_id()
    return hashlib.sha256(f"{machine} {info['Name']} {info['DockerRootDir']}".encode()).hexdigest()[:32]


def _machine_id() -> str:
    with suppress(OSError):
        return Path("/etc/machine-id").read_text("ascii", "replace").strip()
    return ""
