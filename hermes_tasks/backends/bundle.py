"""Builds the bundle: one line of JSON with the guest's source code and its settings.

A backend starts a tiny bootstrap program and sends it the bundle, so nothing is installed in an environment.
The guest answers with one line of JSON too.
"""

import json
import re
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from hermes_tasks.backends import guest_sources, variables
from hermes_tasks.backends.base import BackendError, Spec
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.terminal import Terminal

WARM_INTERPRETER_TTL = 30
"""How long an idle guest keeps the Python interpreter from which it forks programs."""
CONTAINER_HOME = "/tmp/.hermes-tasks"
"""The guest's own folder in a container, which holds its socket."""
CONTAINER_WORKSPACE = "/workspace"
_MAX_LINE_BYTES = 8 * 1024 * 1024


def python_command(python: str, code: str) -> list[str]:
    """Return a command that runs `code`, ignoring the environment's Python variables and site packages."""
    return [python, "-I", "-S", "-X", "utf8", "-c", code]


def bootstrap_command(python: str, *arguments: str) -> list[str]:
    """Return the command that waits for a bundle and then becomes the guest."""
    return [*python_command(python, guest_sources.get_sources()["guest.bootstrap"]), *arguments]


def guest_settings(
    terminal: Terminal,
    spec: Spec,
    *,
    home: str,
    own_workspace: str | None,
    cwd: str | None,
    host_folders: list[str] | None = None,
) -> dict[str, Any]:
    """Return the settings of a guest. All paths are as the guest sees them.

    `home` is the guest's own folder. The guest creates `own_workspace`, and a relative `cwd` starts there.
    A guest that has a file tree of its own gets `host_folders`: the mounts in it that belong to a host.
    """
    return {
        "code_digest": guest_sources.get_digest(),
        "home": home,
        "own_workspace": own_workspace,
        "cwd": cwd,
        "host_folders": host_folders,
        "root_session": spec.workspace,
        "secret": spec.secret,
        "variables": dict(spec.variables),
        "default_variables": variables.for_container(terminal),
        "login_profile": None if spec.is_temporary else _login_profile(terminal, spec),
        "shell_init_files": [] if spec.is_temporary else terminal.shell_init_files,
        "sudo_password": terminal.sudo_password and terminal.sudo_password.get_secret_value(),
        "silence_seconds": TIMINGS.guest_silence_timeout,
        "warm_seconds": WARM_INTERPRETER_TTL,
        "linger_seconds": spec.linger_seconds,
        "python_is_configured": terminal.python is not None,
        "is_temporary": spec.is_temporary,
        "new_parts": list(spec.new_parts),
    }


def _login_profile(terminal: Terminal, spec: Spec) -> dict[str, Any] | None:
    """Return how the guest imports the login profile, or None for a sandbox or container, which has none."""
    if terminal.backend == "ssh":
        return {"withheld": variables.WORKER_SETTINGS, "keep_path_order": False}
    if terminal.backend == "local" and not terminal.is_sandboxed:
        # This is the worker's own login profile, which must not bring back the secrets that were scrubbed.
        listed = "".join(f"|{re.escape(name)}=" for name in spec.secret_variables)
        return {"withheld": variables.WORKER_SECRETS + listed, "keep_path_order": True}
    return None


def encode(entry: str, modules: Iterable[str] | None = None, **fields: object) -> bytes:
    """Return a bundle that runs the module `entry`. It holds `modules`, or by default all of the guest's."""
    sources = guest_sources.get_sources()
    if modules is not None:
        sources = {name: sources[name] for name in modules}
    return json.dumps({"entry": entry, "sources": sources, **fields}).encode() + b"\n"


def read_line(stream: socket.socket, timeout: float, on_wait: Callable[[], object] = lambda: None) -> bytes:
    """Read one line without consuming anything after it, and call `on_wait` after each silent second.

    Raises `EOFError` if the stream ends, and `TimeoutError` if the line is late or too long.
    """
    deadline, received = time.monotonic() + timeout, bytearray()
    stream.settimeout(1)
    try:
        while not received.endswith(b"\n"):
            if time.monotonic() > deadline or len(received) > _MAX_LINE_BYTES:
                raise TimeoutError
            try:
                available = stream.recv(65536, socket.MSG_PEEK)
            except TimeoutError:
                on_wait()
                continue
            if not available:
                raise EOFError
            received += stream.recv(available.find(b"\n") + 1 or len(available))
    finally:
        stream.settimeout(None)
    return bytes(received)


def parse_answer(text: bytes) -> dict[str, Any]:
    """Parse the answer to a bundle. Raise `BackendError` if it is invalid or reports an error."""
    try:
        answer = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise BackendError("It answered with garbage") from None
    if "error" in answer:
        raise BackendError(str(answer["error"])[:1000])
    return answer
