"""The table of requests: for each `op` that a worker can send, the function that handles it.

To add a request, write a handler, add it to the table, and describe it in `protocol/__init__.py`.

A handler takes a `Request`. It either calls `request.done(...)`, at once or from a later callback, or raises
`RequestError`. It runs on the guest's only thread, so slow work belongs in `foreground.call_in_child`.
"""

from __future__ import annotations

from . import bodies, commands, listeners, transfers
from .environment_handlers import EnvironmentHandlers
from .file_handlers import FileHandlers
from .server import GuestServer
from .sessions import SessionTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .requests import Handler, Request


def build_handlers(server: GuestServer, sessions: SessionTable, files: FileHandlers) -> dict[str, Handler]:
    runner = server.runner
    environment = EnvironmentHandlers(server, sessions, files)
    return {
        # Commands and programs
        "command": lambda request: commands.run(runner, sessions.get(request).shell, request),
        "exec": lambda request: _exec(server, sessions, request),
        "background": lambda request: sessions.get(request).processes.start(request),
        "process": lambda request: sessions.get(request).processes.handle_action(request),
        "shell": lambda request: _shell(server, sessions, request),
        "program": lambda request: sessions.get(request).programs.run(request),
        # Files
        "read": bodies.with_reply_in_body(files.read),
        "search": bodies.with_reply_in_body(files.search),
        "load": files.load,
        "commit": files.commit,
        "upload": lambda request: transfers.upload(runner, sessions.get(request).shell, request),
        "download": lambda request: transfers.download(runner, sessions.get(request).shell, request),
        "write_bytes": lambda request: transfers.write_bytes(runner, sessions.get(request).shell, request),
        "read_bytes": lambda request: transfers.read_bytes(runner, sessions.get(request).shell, request),
        "scan_tree": lambda request: _move_tree("scan", server, request),
        "restore_tree": lambda request: _move_tree("restore", server, request),
        "restore_seen_files": files.restore_seen_files,
        # The environment
        "info": environment.get_info,
        "shell_state": environment.describe_shell,
        "export_shells": lambda request: _carry_shells("export_shells", server, sessions, request),
        "import_shells": lambda request: _carry_shells("import_shells", server, sessions, request),
        "check_links": lambda request: _carry_shells("check_links", server, sessions, request),
        "activity": environment.get_idle_time,
        "executions": environment.list_executions,
        "workspace": environment.check_workspace,
        "secrets": environment.add_secrets,
        "linger": environment.set_linger,
        "listen": lambda request: listeners.listen(server, request),
        "adopt": environment.adopt,
        "close_sessions": environment.close_sessions,
        "replace": environment.replace_guest,
        "exit": environment.exit,
    }


def _carry_shells(name: str, server: GuestServer, sessions: SessionTable, request: Request) -> None:
    from . import saved_shells  # a guest's first call must not wait for this import

    getattr(saved_shells, name)(server, sessions, request)


def _move_tree(name: str, server: GuestServer, request: Request) -> None:
    from . import tree_requests  # a guest's first call must not wait for this import

    getattr(tree_requests, name)(server, request)


def _exec(server: GuestServer, sessions: SessionTable, request: Request) -> None:
    from .exact_commands import ExactCommand  # most guests never need it

    ExactCommand(server.runner, sessions.get(request).shell, request)


def _shell(server: GuestServer, sessions: SessionTable, request: Request) -> None:
    from .user_shell import UserShell  # most guests never need it

    UserShell(server.runner, sessions.get(request).shell, request)
