"""What `up` runs: the embedded stack, with its broker on a port and on disk, and with Flower."""

import random
import secrets
import shlex
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import click

from hermes_tasks.cli.exits import interrupt_on_signals
from hermes_tasks.config.snapshot import load_snapshot
from hermes_tasks.config.state import StateFolder
from hermes_tasks.embedded.persistence import Persistence
from hermes_tasks.embedded.stack import EmbeddedStack
from hermes_tasks.embedded.up_folder import Addresses, UpFolder
from hermes_tasks.model.address import DEFAULT_NAMESPACE, URL_VARIABLE, BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError, ConfigError
from hermes_tasks.monitoring import flower

LOOPBACK = "127.0.0.1"
FLOWER_PORT = 5555
PORTS = range(10_000, 30_000)
START_TIMEOUT = 600
"""Redis first replays its append-only file, which may be large."""


class UpOptions(NamedTuple):
    broker: str | None
    namespace: str
    port: int | None
    flower_port: int | None
    workers: int
    config: str | None
    state_dir: str | None


def run(options: UpOptions) -> None:
    profiles = load_snapshot(options.config).served
    state = StateFolder.open(options.state_dir)
    with _reporting_file_errors():
        folder = UpFolder(state)
        last = folder.load()
        persistence = Persistence(str(folder.path / "redis"), folder.broker_lock)
        persistence.check()
    addresses = _choose_addresses(options, last)
    address = BrokerAddress.parse(
        f"redis://:{addresses.password}@{LOOPBACK}:{addresses.port}/0", options.namespace
    )
    extra_services = {}
    if flower.is_installed():
        arguments = [f"--port={_choose_flower_port(options.flower_port, addresses)}"]
        extra_services["hermes_tasks.monitoring.flower.server"] = {
            "arguments": arguments,
            "login": addresses.flower_login,
        }
    interrupt_on_signals()
    names = [f"worker-{number + 1}" for number in range(options.workers)]
    stack = EmbeddedStack(options.config, state.path, address, names, extra_services, persistence)
    with closing(stack.wait_until_ready(START_TIMEOUT)), suppress(KeyboardInterrupt):
        with _reporting_file_errors():  # only now, so that a start that fails changes no address
            folder.save(addresses)
        if last and (last.port, last.password) != (addresses.port, addresses.password):
            click.echo("The broker's URL has changed as you asked. Give the gateways the new one.", err=True)
        lines = {
            "Broker": f"{address}",
            "Workers": f"{', '.join(names)}, with beat, serving {', '.join(profiles)}",
            "Flower": stack.statuses.get("flower", flower.MISSING),
            "Files": state.path,
        }
        click.echo("\n".join([*(f"{name:9}{text}" for name, text in lines.items()), *_advice(address)]))
        while status := stack.read_status():
            click.echo(" ".join(["Started again:", *status.values()]))
        raise BrokerUnavailableError("The broker, a worker or Flower has stopped, and so has the rest.")


def _choose_addresses(options: UpOptions, last: Addresses | None) -> Addresses:
    """Prefer --port, then the URL that is given, then the last run's."""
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
        flower_login=last.flower_login if last else flower.generate_login(),
    )


def _choose_flower_port(given: int | None, addresses: Addresses) -> int:
    """Return this run's port, and put the one to remember in `addresses`."""
    if given:
        addresses.flower_port = given
        return given
    port = addresses.flower_port or (FLOWER_PORT if given is None else 0)
    if not port or port == addresses.port or not _is_free(port):
        port = _find_free_port(besides=addresses.port)
        if addresses.flower_port:
            click.echo(f"Flower's port {addresses.flower_port} is taken, so this run uses {port}.", err=True)
    addresses.flower_port = addresses.flower_port or port
    return port


def _find_free_port(besides: int = 0) -> int:
    """Avoid the ephemeral range, where any outgoing connection could have the port at the next start."""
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


def _advice(address: BrokerAddress) -> list[str]:
    variables = {URL_VARIABLE: address.url}
    if address.namespace != DEFAULT_NAMESPACE:
        variables["HERMES_TASKS_NAMESPACE"] = address.namespace
    return [
        "\nTo connect a gateway, such as Hermes Agent with the plugin hermes-tasks, start it after:\n",
        *(f"  export {name}={shlex.quote(value)}" for name, value in variables.items()),
        "\nHermes Agent prefers a value in its own .env file, so change any that is there.",
        "\nhermes-tasks is ready. Ctrl-C stops it.",
    ]
