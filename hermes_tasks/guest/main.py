"""The guest's entry point: it builds the server, runs the event loop, and reports a crash."""

from __future__ import annotations

import json
import os
import select
import signal
from contextlib import suppress

from ..protocol import process_tree
from ..protocol.folders import remove_tree
from . import crashes
from .connection import WorkerConnection, accept_connections
from .file_handlers import FileHandlers
from .handlers import build_handlers
from .job_runner import JobRunner
from .loop import EventLoop
from .requests import RequestError, encode_error
from .server import GuestServer
from .sessions import SessionTable
from .workspace import prepare_folders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

START_ERROR_TIMEOUT = 5
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(bundle: dict[str, Any]) -> None:
    """Run the guest until it is told to exit or has waited too long for a worker, and then end the process.

    `bundle["settings"]` holds two descriptors: `stream`, the connection on which the bundle arrived, and
    `listener`, the socket on which later workers attach. A guest that replaces another (`replacement.py`) has
    only the second.
    """
    if bundle.get("is_trial"):
        _configure_process()
        _build_server(bundle)
        os._exit(0)
    has_left_report = False
    try:
        log = crashes.CrashLog()
        bundle["settings"]["crash_log"] = log.fd
        server = None
        try:
            _configure_process()
            server = _build_server(bundle) if "inherited" in bundle else _start_server(bundle)
            if server is not None:
                _serve(server)
        except BaseException as error:
            text = crashes.describe(error)
            text = text if server is None else server.redact_secrets(text)
            if not (server and server.attached and server.attached.report_crash(text)):
                log.write(text)
                has_left_report = True
                settings = bundle["settings"]
                if settings.get("in_container") and not isinstance(error, crashes.StopSignalError):
                    crashes.wait_with_report(text, settings["home"], settings["linger_seconds"])
    finally:
        if not has_left_report:  # otherwise, the worker that reads the report removes the folder
            with suppress(OSError):
                remove_tree(bundle["settings"]["home"])
        os._exit(0)


def _configure_process() -> None:
    process_tree.adopt_orphans()
    # A command could reopen a dumpable process's stream to the worker through /proc.
    process_tree.prctl(process_tree.PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for signum in STOP_SIGNALS:
        signal.signal(signum, crashes.raise_stop_signal)


def _start_server(bundle: dict[str, Any]) -> GuestServer | None:
    """Build the server, and reply to the bundle with one line of JSON. Return None if the start failed.

    After that line, the stream carries frames.
    """
    settings = bundle["settings"]
    try:
        prepare_folders(settings)
        server = _build_server(bundle)
    except (OSError, RequestError) as error:
        os.write(settings["stream"], json.dumps({"error": encode_error(error)["message"]}).encode() + b"\n")
        # Exiting would stop a container, and with it the stdio proxy that still has to forward the reply.
        select.select([settings["stream"]], [], [], START_ERROR_TIMEOUT)
        return None
    os.write(settings["stream"], b"{}\n")
    WorkerConnection(server, settings["stream"])  # the event loop keeps a reference to it
    return server


def _build_server(bundle: dict[str, Any]) -> GuestServer:
    settings = bundle["settings"]
    runner = _build_job_runner(settings)
    server = GuestServer(runner, settings)
    sessions = SessionTable(server, bundle)
    files = FileHandlers(runner, sessions)
    handlers = build_handlers(server, sessions, files)
    if "inherited" in bundle:
        from .replacement import restore

        restore(bundle, server, sessions, files, handlers)
    else:
        sessions.read_startup_files()
    server.start(handlers)
    accept_connections(server, settings["listener"])
    return server


def _build_job_runner(settings: dict[str, Any]) -> JobRunner:
    runner = JobRunner(EventLoop(), settings["warm_seconds"])
    if "limits" in settings:
        # Only sandboxes and containers have limits. Other guests start faster without these imports.
        from .limits import ResourceLimits
        from .quota import DiskQuota

        runner.limits = ResourceLimits(runner.loop, runner.jobs, settings)
        if settings["limits"]["disk"]:
            runner.quota = DiskQuota(runner.loop, runner.jobs, settings)
    return runner


def _serve(server: GuestServer) -> None:
    devnull = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(devnull, fd)
    try:
        server.loop.run()
    finally:
        for signum in STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        server.kill_all_jobs()
