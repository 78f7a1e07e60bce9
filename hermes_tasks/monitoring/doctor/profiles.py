"""Checks a profile by starting its backend and its tool sources on this machine, as a worker would."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from hermes_tasks.backends import limits
from hermes_tasks.backends.base import BackendContext, BackendError, Spec, UnreachableError
from hermes_tasks.backends.local import default_sandbox
from hermes_tasks.backends.registry import backend_for
from hermes_tasks.backends.sandbox import bubblewrap, landlock
from hermes_tasks.catalog.sources.connection import Connector
from hermes_tasks.catalog.sources.mcp import McpConnector
from hermes_tasks.catalog.sources.plugin import PluginConnector
from hermes_tasks.catalog.sources.source import Source
from hermes_tasks.codemode.ticket import issue_ticket
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.network import proxies_with_password
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.sources import McpServer, Plugin
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.guest_connection import GuestConnection, GuestDisconnectedError
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.listing import Origin
from hermes_tasks.monitoring.doctor.findings import Check, CheckResult

_BACKEND_FIXES = {
    "local": "Check terminal.cwd and terminal.python. A sandbox needs bubblewrap or else Landlock.",
    "docker": "Check that `docker info` works for this user and DOCKER_HOST, and pull terminal.docker_image.",
    "ssh": "Check terminal.ssh_host, ssh_port, ssh_user and ssh_key, and that the host has Python 3.8+.",
    "singularity": "Check that `apptainer exec` works for this user with terminal.singularity_image.",
}
_OTHER_BACKEND_FIX = "Check the backend's package, its credentials and its keys under terminal."


def build_checks(
    name: str, settings: ProfileSettings, context: BackendContext, deadline: float
) -> Iterator[Check]:
    mask, terminal = Masker(settings.secrets), settings.profile.terminal
    fix = _BACKEND_FIXES.get(terminal.backend, _OTHER_BACKEND_FIX)
    yield Check(f"{name}: backend", partial(_check_backend, name, terminal, context, deadline), fix, mask)
    for origin, source in settings.profile.sources.items():
        if not source.enabled:
            continue
        if not isinstance(source, McpServer):
            fix = f"Check plugins.{origin.name}, and that its code can be imported"
        elif source.command:
            fix = f"Run the command of mcp_servers.{origin.name} by hand, and check its args and env"
        else:
            fix = f"Check that the server is up, and the url and headers of mcp_servers.{origin.name}"
        fix += ". `enabled: false` turns it off."
        yield Check(
            f"{name}: {origin.toolset}", partial(_check_source, name, origin, source, deadline), fix, mask
        )


def _check_backend(
    profile: str, terminal: Terminal, context: BackendContext, deadline: float
) -> Iterator[CheckResult]:
    """Create an environment, complete the handshake with its guest, and destroy the environment."""

    def progress(doing: str) -> None:
        if time.monotonic() > deadline:
            raise BackendError(f"It was still starting, and may need a longer --timeout. {doing}")

    backend = backend_for(context, terminal)
    backend.place()
    name, secret = secrets.token_hex(16), secrets.token_hex(16)
    spec = Spec(name, name, profile, progress, secret, variables={}, linger_seconds=0)
    with ExitStack() as cleanup:
        cleanup.callback(backend.remove_workspace, name)
        cleanup.callback(backend.destroy, name)
        try:
            stream = backend.create(spec)
        except UnreachableError:
            cleanup.pop_all()  # cleaning up would need the backend too
            raise
        with closing(GuestConnection(stream)) as connection:
            try:
                refusal = connection.handshake(secret, 1, TIMINGS.guest_handshake_timeout)
            except GuestDisconnectedError:
                raise BackendError("Its guest did not answer") from None
    if refusal:
        raise BackendError(f"Its guest refused this worker's {refusal}")
    yield CheckResult("ok", f"An environment starts on {terminal.backend}.")
    if terminal.backend == "local":
        yield from _check_sandbox(terminal)
    named = {*terminal.env_passthrough, *terminal.docker_forward_env, *terminal.docker_env}
    withheld = [it for it in proxies_with_password() if it not in named]
    if withheld and terminal.backend in ("local", "docker", "singularity"):
        problem = f"Commands are not given {', '.join(withheld)}, because of the password in the address."
        yield CheckResult(
            "warning", problem, "If they may see it, name the variable in terminal.env_passthrough."
        )


def _check_sandbox(terminal: Terminal) -> Iterator[CheckResult]:
    """Report what the sandbox enforces on a local session."""
    if not terminal.is_sandboxed:
        problem = (
            "There is no sandbox: a session can read the other sessions' files and the worker's secrets."
        )
        yield CheckResult(
            "warning", problem, "Remove terminal.confine: false, unless you trust every session."
        )
        return
    sandbox = "bubblewrap" if terminal.confine else default_sandbox()
    what = "files, variables and processes" if sandbox == "bubblewrap" else "files and variables"
    network = "shares the worker's network" if terminal.sandbox_has_network else "has no network"
    hidden = f"{sandbox} hides the {what} of the worker and of other sessions."
    yield CheckResult(
        "ok", f"The sandbox is enforced: {hidden} A session {network}. {limits.describe(terminal)}"
    )
    if sandbox == "Landlock":
        gaps = " ".join(["Landlock is weaker than bubblewrap.", *landlock.limitations()])
        yield CheckResult(
            "warning", gaps, f"Install bubblewrap, or make it work: {bubblewrap.unavailable_reason()}."
        )
    if terminal.sudo_password:
        yield CheckResult(
            "warning", "sudo cannot work in a sandbox.", "Set terminal.confine: false to use it."
        )


def _check_source(
    profile: str, origin: Origin, settings: McpServer | Plugin, deadline: float
) -> Iterator[CheckResult]:
    """Start an MCP server or a plugin, and report the tools that it lists."""
    connector: Connector = (
        McpConnector(settings)
        if isinstance(settings, McpServer)
        else PluginConnector(origin.name, settings, issue_ticket)
    )
    timeout = min(settings.connect_timeout, max(0, deadline - time.monotonic()))
    with closing(Source(profile, origin, settings, connector)) as source:
        if (registry := source.wait_for_registry(CancelScope(), timeout)) is None:
            raise BackendError(source.problem or f"It did not list its tools within {timeout:.0f} s.")
    count = len(registry.tools)
    yield CheckResult("ok", "It lists 1 tool." if count == 1 else f"It lists {count} tools.")
    for tool, reason in list(registry.refused.items())[:20]:
        yield CheckResult(
            "warning", f"The tool {tool} is refused. {reason}", "Correct it there, or exclude it."
        )
