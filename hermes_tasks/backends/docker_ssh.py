"""A Docker client for an `ssh://` address, in which each HTTP connection has its own SSH connection.

The SDK's transport runs them all as sessions of one SSH connection. sshd allows ten of those by default, and
each environment keeps one open.
"""

import os
import shlex
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.transport.unixconn import UnixHTTPAdapter
from urllib3.connection import HTTPConnection
from urllib3.connectionpool import HTTPConnectionPool

from hermes_tasks.backends import ssh_connection
from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.remote import as_socket
from hermes_tasks.config.terminal import Terminal


def client_over_ssh(address: str, version: str, timeout: int, pool_size: int) -> Any:
    """Return a client for `ssh://[user@]host[:port][/path/of/socket]`, as Docker's command line reads it."""
    client = docker.DockerClient("unix:///unused", version=version, timeout=timeout)
    new_pool = partial(_SshConnectionPool, "localhost", maxsize=pool_size, address=address)
    client.api.mount("http+docker://", _SshAdapter(new_pool))
    return client


class _SshHttpConnection(HTTPConnection):
    """An HTTP connection whose socket is `docker system dial-stdio` on the SSH host."""

    def __init__(self, *arguments: Any, address: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._address = urlsplit(address)

    def connect(self) -> None:
        path = self._address.path.rstrip("/")
        argv = ["docker", *(["--host", f"unix://{path}"] if path else []), "system", "dial-stdio"]
        # The host receives every session's secrets, so its key must be known in advance.
        host = Terminal(ssh_host=self._address.netloc, ssh_host_key_policy="strict")
        try:
            self._command = ssh_connection.run(host, Path(os.devnull), shlex.join(argv))
        except BackendError as error:
            raise BackendError(f"The SSH host in DOCKER_HOST cannot be used. {error}") from error
        self.sock: socket.socket = as_socket(self._command)

    def getresponse(self) -> Any:
        try:
            return super().getresponse()
        except ConnectionError:
            if stderr := self._command.errors().strip():
                raise BackendError(
                    f"Docker cannot be reached over SSH. The host said: {stderr[-500:]}"
                ) from None
            raise


class _SshConnectionPool(HTTPConnectionPool):
    ConnectionCls = _SshHttpConnection


class _SshAdapter(UnixHTTPAdapter):
    """The SDK's adapter for a Unix socket, with its connection pools replaced by ours."""

    def __init__(self, new_pool: Callable[[], _SshConnectionPool]) -> None:
        super().__init__("unused")
        self._new_pool = new_pool
        self._pool = new_pool()

    def get_connection(self, url: Any, proxies: Any = None) -> Any:
        return self._pool

    def close(self) -> None:
        """Close the pooled connections. As with the SDK's adapters, a later request opens a new one."""
        closed, self._pool = self._pool, self._new_pool()
        closed.close()
