"""The stack that `hermes-tasks up` runs: a broker on a TCP port with its data on disk, workers and Flower."""

import random
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.embedded.persistence import Persistence
from hermes_tasks.embedded.stack import EmbeddedStack
from hermes_tasks.embedded.up_folder import Addresses, UpFolder
from hermes_tasks.model.address import URL_VARIABLE, BrokerAddress
from hermes_tasks.model.errors import ConfigError

LOOPBACK = "127.0.0.1"
FLOWER_PORT = 5555
PORTS = range(10_000, 30_000)
START_TIMEOUT = 600
"""This is long because Redis first replays its append-only file, which may be large."""


class UpOptions(NamedTuple):
    """The options of the `up` command."""

    broker: str | None
    namespace: str
    port: int | None
    flower_port: int | None
    workers: int
    config: str | None
    state_dir: str | None
    store: str | None


class UpStack:
    """Prepares and starts an `EmbeddedStack` whose addresses and data persist in the state folder."""

    def __init__(
        self, options: UpOptions, *, has_flower: bool, new_flower_login: str, warn: Callable[[str], object]
    ) -> None:
        """Lock the state folder and choose the addresses. Only a first run uses `new_flower_login`."""
        self._config = options.config
        self._warn = warn
        self.store = options.store
        self.profiles = list(load_worker_config(options.config).served)
        self.worker_names = [f"worker-{number + 1}" for number in range(options.workers)]
        self.state = StateFolder.open(options.state_dir)
        with _reporting_file_errors():
            self._folder = UpFolder(self.state, warn)
            self._last_addresses = self._folder.load()
            self._persistence = Persistence(str(self._folder.path / "redis"), self._folder.broker_lock)
            self._persistence.check()
        self._addresses = addresses = _choose_addresses(options, self._last_addresses, new_flower_login)
        url = f"redis://:{addresses.password}@{LOOPBACK}:{addresses.port}/0"
        self.address = BrokerAddress.parse(url, options.namespace)
        self._extra_services: dict[str, dict[str, object]] = {}
        if has_flower:
            self._extra_services["hermes_tasks.monitoring.flower.server"] = {
                "arguments": [f"--port={_choose_flower_port(options.flower_port, addresses, warn)}"],
                "login": addresses.flower_login,
            }

    def start(self) -> EmbeddedStack:
        """Start the broker and the services, and wait until they are ready."""
        stack = EmbeddedStack(
            self._config,
            self.state.path,
            self.address,
            self.worker_names,
            self._extra_services,
            self._persistence,
            store=self.store,
        )
        return stack.wait_until_ready(START_TIMEOUT)

    def save_addresses(self) -> None:
        """Save the addresses for the next run. Call this after `start`, so a failed start changes none."""
        last, current = self._last_addresses, self._addresses
        with _reporting_file_errors():
            self._folder.save(current)
        if last and (last.port, last.password) != (current.port, current.password):
            self._warn("The broker's URL has changed as you asked. Give the gateways the new one.")


def _choose_addresses(options: UpOptions, last: Addresses | None, new_flower_login: str) -> Addresses:
    """Choose the broker's port and password: from `--port`, else a given URL, else the last run."""
    port, password = (last.port, last.password) if last else (0, secrets.token_hex(16))
    if options.broker:
        given = urlsplit(BrokerAddress.parse(options.broker, options.namespace).url)
        is_local = given.scheme == "redis" and given.hostname in (LOOPBACK, "localhost")
        if is_local and given.password and not given.username and given.path in ("", "/", "/0"):
            port, password = 6379 if given.port is None else given.port, given.password
        elif options.port is None:
            raise ConfigError(
                f"`up` starts a broker of its own. Unset {URL_VARIABLE}, or make it "
                f"redis://:PASSWORD@{LOOPBACK}:PORT/0. For another broker, run `worker`, `beat` and `flower`."
            )
    port = options.port or port
    if not port or (options.port == 0 and not _is_free(port)):
        port = _find_free_port()
    elif not _is_free(port):
        raise ConfigError(
            f"The broker's port {port} is taken. Stop what is there, or give another --port, "
            "which changes the URL that gateways need."
        )
    return Addresses.model_construct(
        port=port,
        password=password,
        flower_port=last.flower_port if last else None,
        flower_login=last.flower_login if last else new_flower_login,
    )


def _choose_flower_port(given: int | None, addresses: Addresses, warn: Callable[[str], object]) -> int:
    """Return Flower's port for this run, and set the port to remember in `addresses`.

    The two differ when the remembered port is taken, so that a later run can return to it.
    """
    if given:
        addresses.flower_port = given
        return given
    port = addresses.flower_port or (FLOWER_PORT if given is None else 0)
    if not port or port == addresses.port or not _is_free(port):
        port = _find_free_port(besides=addresses.port)
        if addresses.flower_port:
            warn(f"Flower's port {addresses.flower_port} is taken, so this run uses {port}.")
    addresses.flower_port = addresses.flower_port or port
    return port


def _find_free_port(besides: int = 0) -> int:
    """Return a free port. Avoid the ephemeral range, where any connection could take it between runs."""
    ephemeral = range(0)
    with suppress(OSError):
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_bytes().split())
        ephemeral = range(low, high + 1)
    ports = [it for it in PORTS if it not in ephemeral] or list(PORTS)
    random.shuffle(ports)
    if port := next((it for it in ports if it != besides and _is_free(it)), None):
        return port
    raise ConfigError(f"No port from {PORTS[0]} to {PORTS[-1]} is free. Give --port and --flower-port.")


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((LOOPBACK, port)):
        return True
    return False


@contextmanager
def _reporting_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"The state folder cannot be used: {error}.") from None
