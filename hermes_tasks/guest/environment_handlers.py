"""Handlers of the requests with which a worker inspects and manages the environment as a whole."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

from .file_handlers import FileHandlers
from .requests import Request
from .server import GuestServer
from .sessions import SessionTable
from .workspace import is_workspace_empty, list_empty_parts, prepare_folders


class EnvironmentHandlers:
    """Each public method handles one request. `handlers.py` gives the requests' names."""

    def __init__(self, server: GuestServer, sessions: SessionTable, files: FileHandlers) -> None:
        self._server = server
        self._settings = server.settings
        self._sessions = sessions
        self._files = files

    def get_info(self, request: Request) -> None:
        system, shell = os.uname(), self._sessions.get(request).shell
        request.done(
            os=system.sysname,
            os_release=system.release,
            machine=system.machine,
            python="{}.{}.{}".format(*sys.version_info),
            cwd=shell.cwd([], peek=True),
            workspace=shell.workspace,
        )

    def describe_shell(self, request: Request) -> None:
        """Describe a session's shell. If the session is new here, first move it to `return_to`, if given."""
        is_new = request.session_ref not in self._sessions
        shell, return_to = self._sessions.get(request).shell, request.arguments["return_to"]
        if is_new and return_to and shell.move_to(return_to):
            request.notices.append(f"You are in {return_to} again, because the call was approved there.")
        request.done(
            cwd=shell.cwd([], peek=True),
            changes=shell.digest_changes(self._sessions.initial_shell),
            loads=shell.loads,
            workspace_is_empty=is_workspace_empty(self._settings),
        )

    def get_idle_time(self, request: Request) -> None:
        runner = self._server.runner
        idle = time.monotonic() - max(self._server.last_used_at, runner.last_job_ended)
        request.done(
            idle_seconds=0 if self._server.is_busy else idle,
            longest_call_seconds=self._server.executions.longest_seconds,
        )

    def replace_guest(self, request: Request) -> None:
        """Switch to the code in the request, unless that would end a job or another request."""
        attached = self._server.attached
        if (
            self._server.is_busy
            or self._server.runner.helpers
            or attached is None
            or len(attached.requests) > 1
        ):
            request.done(is_replaced=False)
            return
        from .replacement import replace

        replace(self._server, self._sessions, self._files, request)

    def list_executions(self, request: Request) -> None:
        """Tell a worker that takes a call over what the call has started here."""
        table, call_id = self._server.executions, request.arguments["call_id"]
        ids = list(table.take_call(call_id, self._server.attached))
        request.done(ids=ids, was_dropped=table.was_dropped(call_id))

    def check_workspace(self, request: Request) -> None:
        request.done(
            workspace_is_empty=is_workspace_empty(self._settings),
            empty_parts=list_empty_parts(self._settings),
            new_parts=self._settings.get("new_parts", []),
        )

    def add_secrets(self, request: Request) -> None:
        self._server.secrets.update(request.arguments)
        request.done()

    def set_linger(self, request: Request) -> None:
        self._settings["linger_seconds"] = float(request.arguments["seconds"])
        request.done()

    def adopt(self, request: Request) -> None:
        """Assign a guest from a warm pool to a session.

        The guest switches from folders that are named after its id to those named after the session.
        """
        arguments, settings = request.arguments, self._settings
        folder, name = os.path.split(settings["own_workspace"] or "")
        if name == arguments["warm_id"]:
            with suppress(OSError):
                os.rmdir(settings["own_workspace"])
            settings["own_workspace"] = os.path.join(folder, arguments["workspace"])
            settings["new_parts"] = [it for it in settings.get("new_parts", ()) if it != "workspace"]
            prepare_folders(settings)
        folder, name = os.path.split(settings.get("own_home") or "")
        if name == arguments["warm_id"]:
            old, settings["own_home"] = settings["own_home"], os.path.join(folder, arguments["workspace"])
            for variables in (os.environ, self._sessions.initial_shell.variables):
                for name, value in list(variables.items()):
                    variables[name] = value.replace(old, settings["own_home"])
        settings.update(secret=arguments["secret"], linger_seconds=arguments["linger_seconds"])
        settings["root_session"] = arguments["workspace"]
        self._server.fencing_token = arguments["fencing_token"]
        request.done()

    def close_sessions(self, request: Request) -> None:
        # The worker passes on the arguments of a stored call, in which session references are "shells".
        session_refs = request.arguments["shells"]
        self._server.executions.stop_sessions(session_refs)
        self._sessions.close(session_refs)
        self._files.forget(session_refs)
        request.done()

    def exit(self, request: Request) -> None:
        """Kill every job, reply, and exit as soon as the worker closes the stream.

        Exiting at once would stop a container before the reply had left it.
        """
        self._settings["linger_seconds"] = 0
        self._server.kill_all_jobs(keep_open=request)
        request.done(
            workspace_is_empty=is_workspace_empty(self._settings),
            cpu_ms=self._server.runner.cpu_meter.take_report(),
            seen_files=self._files.export_seen_files(self._settings["own_workspace"]),
        )
