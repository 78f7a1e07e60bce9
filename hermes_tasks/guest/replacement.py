"""Replaces the guest's code with a worker's, in the same process, so that the environment loses nothing.

The guest executes a new interpreter with a new bundle. That bundle has the old settings, with the descriptors
that they name, and the state in `inherited`. Both are therefore part of the protocol.
"""

from __future__ import annotations

import json
import marshal
import os
import socket
import subprocess
import sys
from contextlib import suppress

from . import listeners
from .file_handlers import FileHandlers
from .pipes import ChildDescriptors
from .requests import Request, RequestError, decode_bytes, encode_bytes
from .server import GuestServer
from .sessions import SessionTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .requests import Handler

TRIAL_TIMEOUT = 10  # less than the time for which a worker tolerates silence
_NOTICE = (
    "The program that runs this environment's commands was replaced with the worker's version. All files, "
    "the directory, exported variables, functions and aliases are kept."
)
_SEEN_BY_MODEL = ("command", "background", "process", "program", "read", "search", "load")
"""The requests whose notices reach a model."""


def replace(server: GuestServer, sessions: SessionTable, files: FileHandlers, request: Request) -> None:
    """Become the guest whose code is in the request. The worker closes the stream, and attaches again.

    A guest that fails to start takes its container with it, so the new code first starts in a child.
    """
    arguments, runner = request.arguments, server.runner
    settings = {**server.settings, "code_digest": arguments["digest"]}
    state = {
        "fencing_token": server.fencing_token,
        "secrets": server.secrets,
        "dropped_calls": server.executions.export_dropped(),
        "service_listeners": server.service_listeners,
        "shells": sessions.export_shells(),
        "seen_files": files.export_all_seen_files(),
        "cpu_seconds": runner.cpu_meter.seconds,
        "subreapers": [],
    }
    bundle = {"entry": "guest.main", "sources": arguments["sources"], "bytecode": arguments["bytecode"]}
    # `destroy` recognizes the process by its arguments.
    argv = [sys.executable, "-I", "-S", "-X", "utf8", "-c", bundle["sources"]["guest.loader"], *sys.argv[1:]]
    kept = [*_list_descriptors(settings), *server.service_listeners]

    def encode(**fields: object) -> bytes:
        # JSON has no bytes, in which the shell's definitions are kept.
        return json.dumps({**bundle, "inherited": encode_bytes(marshal.dumps(state, 4)), **fields}).encode()

    # With a password, the child would take over the socket on which this process serves it.
    _run_trial(argv, encode(settings={**settings, "sudo_password": None}, is_trial=True), kept)
    state["subreapers"] = subreapers = runner.export_subreapers()
    with ChildDescriptors(server.loop) as child_fds:
        os.dup2(child_fds.memory_file(encode(settings=settings)), 0)
    request.done(is_replaced=True)
    if server.attached is not None:
        server.attached.wait_for_close()
    os.dup2(settings["crash_log"], 2)
    for fd in (*kept, *(control for _, control in subreapers)):
        os.set_inheritable(fd, True)
    os.execv(argv[0], argv)


def restore(
    bundle: dict[str, Any],
    server: GuestServer,
    sessions: SessionTable,
    files: FileHandlers,
    handlers: dict[str, Handler],
) -> None:
    """Take over the state that the previous code left in the bundle, and have `handlers` give a notice."""
    state = marshal.loads(decode_bytes(bundle.pop("inherited")))
    controls = [control for _, control in state["subreapers"]]
    for fd in (*_list_descriptors(server.settings), *state["service_listeners"], *controls):
        os.set_inheritable(fd, False)
    server.fencing_token, server.secrets = state["fencing_token"], state["secrets"]
    server.executions.restore_dropped(*state["dropped_calls"])
    server.runner.cpu_meter.seconds = state["cpu_seconds"]
    server.runner.restore_subreapers(state["subreapers"])
    for fd, service in state["service_listeners"].items():
        listeners.serve(server, socket.socket(fileno=fd), service)
    sessions.restore_shells(state["shells"])
    files.load_seen_files(state["seen_files"])
    untold = set(state["shells"]["sessions"])
    handlers.update({name: _with_notice(handlers[name], untold) for name in _SEEN_BY_MODEL})
    with suppress(OSError):  # the next program writes it again, from the new sources
        os.unlink(os.path.join(server.settings["home"], "hermes_tools.py"))


def _with_notice(handler: Handler, untold: set[str]) -> Handler:
    def wrapper(request: Request) -> None:
        if request.session_ref in untold:
            untold.remove(request.session_ref)
            request.notices.append(_NOTICE)
        handler(request)

    return wrapper


def _run_trial(argv: list[str], bundle: bytes, descriptors: list[int]) -> None:
    """Have a child build the new guest and exit. Raise `RequestError` if it fails."""
    try:
        trial = subprocess.run(
            argv, input=bundle, capture_output=True, pass_fds=descriptors, timeout=TRIAL_TIMEOUT, check=False
        )
    except subprocess.TimeoutExpired:
        raise RequestError("The new code did not start in time.") from None
    if trial.returncode:
        raise RequestError(f"The new code does not start: {trial.stderr.decode(errors='replace')[-1000:]}")


def _list_descriptors(settings: dict[str, Any]) -> list[int]:
    """Return the descriptors that a guest is given at its start, and cannot open again."""
    found = [settings["listener"]]
    if "pid_file" in settings:
        found.append(settings["pid_file"])
    if files := settings.get("files"):
        found += [files["score"], files["kills_seen"], *files["events"]]
    return found
