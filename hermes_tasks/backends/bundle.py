"""The guest as it is sent to an environment: source code, which needs no installing."""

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
CONTAINER_HOME = "/tmp/.hermes-tasks"
CONTAINER_WORKSPACE = "/workspace"
_MAX_LINE_BYTES = 8 * 1024 * 1024


def python_command(python: str, code: str) -> list[str]:
    return [python, "-I", "-S", "-X", "utf8", "-c", code]


def bootstrap_command(python: str, *arguments: str) -> list[str]:
    return [*python_command(python, guest_sources.get_sources()["guest.bootstrap"]), *arguments]


def guest_settings(
    terminal: Terminal, spec: Spec, *, home: str, own_workspace: str | None, cwd: str | None
) -> dict[str, Any]:
    """Paths are as the guest sees them. It makes `own_workspace`, and a relative `cwd` starts from there."""
    return {
        "home": home,
        "own_workspace": own_workspace,
        "cwd": cwd,
        "secret": spec.secret,
        "variables": dict(spec.variables),
        "default_variables": variables.for_container(terminal),
        "login_profile": _login_profile(terminal, spec),
        "shell_init_files": terminal.shell_init_files,
        "sudo_password": terminal.sudo_password and terminal.sudo_password.get_secret_value(),
        "silence_seconds": TIMINGS.guest_silence_timeout,
        "warm_seconds": WARM_INTERPRETER_TTL,
        "linger_seconds": spec.linger_seconds,
        "python_is_configured": terminal.python is not None,
    }


def _login_profile(terminal: Terminal, spec: Spec) -> dict[str, Any] | None:
    """Says how the guest takes in the login profile. A sandbox or a container has no login."""
    if terminal.backend == "ssh":
        return {"withheld": variables.WORKER_SETTINGS, "keep_path_order": False}
    if terminal.backend == "local" and not terminal.is_sandboxed:
        # This is the worker's own profile, which must not hand over the secrets that were scrubbed.
        listed = "".join(f"|{re.escape(name)}=" for name in spec.secret_variables)
        return {"withheld": variables.WORKER_SECRETS + listed, "keep_path_order": True}
    return None


def encode(entry: str, modules: Iterable[str] | None = None, **fields: object) -> bytes:
    sources = (
        guest_sources.get_sources()
        if modules is None
        else {name: guest_sources.get_sources()[name] for name in modules}
    )
    return json.dumps({"entry": entry, "sources": sources, **fields}).encode() + b"\n"


def read_line(stream: socket.socket, timeout: float, on_wait: Callable[[], object] = lambda: None) -> bytes:
    """Takes nothing past the line's end. Raises `EOFError` or `TimeoutError` if that does not come."""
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
    try:
        answer = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise BackendError("It answered with garbage") from None
    if "error" in answer:
        raise BackendError(str(answer["error"])[:1000])
    return answer
