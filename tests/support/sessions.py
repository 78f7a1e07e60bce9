"""Shorthands for using a session. They go through its tools, so they work on any backend."""

import base64
import shlex

from support.waiting import TIMEOUT, output_until

APPEND = {"command": "echo x >> runs"}
ONE_AT_A_TIME = {"default": {"limits": {"session": {"concurrent_calls": 1}}}}


class Tools:
    def __init__(self, session):
        self.session = session

    def __getattr__(self, tool):
        return lambda **arguments: self.session.call(tool, arguments, timeout=60)

    def sh(self, command, **arguments):
        """Run a command that must succeed, and return its output."""
        result = self.terminal(command=command, **arguments)
        assert (result.status, result.value["exit_code"]) == ("ok", 0), result
        return result.value["output"]

    def run(self, code):
        """Run a Python program that must succeed, and return its output."""
        result = self.execute_code(code=code)
        assert result.status == "ok", result
        return result.value["output"]

    def start(self, command, **arguments):
        return self.terminal(command=command, background=True, **arguments).value["session_id"]

    def put(self, path, data):
        encoded = base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
        path = shlex.quote(path)
        self.sh(f'mkdir -p -- "$(dirname -- {path})" && echo {encoded} | base64 -d > {path}')

    def get(self, path):
        return base64.b64decode(self.sh(f"base64 < {shlex.quote(path)}"))


def profile(**terminal):
    """Return profiles that hold only `default`, with these `terminal` settings."""
    return {"default": {"terminal": terminal}}


def keep_busy(session, sleeper, **options):
    """Submit a command that does not end by itself, and return its call once it is running."""
    call = session.submit("terminal", {"command": f"echo in; {sleeper}"}, **options)
    output_until(call, "in")
    return call


def run_until(session, file, then="", **options):
    """Submit a command that waits for `file` and then runs `then`. Return its call once it is waiting."""
    command = f"echo in; until [ -e {file} ]; do sleep .05; done; {then}"
    call = session.submit("terminal", {"command": command}, **options)
    output_until(call, "in")
    return call


def outcome_of(call):
    result = call.result(TIMEOUT)
    return result.status, result.error and result.error.code


def session_opener(client, prefix, default_profile):
    """Yield a function that opens sessions, and close them afterwards. A fixture uses it as its body."""
    sessions = []

    def open_session(profile=default_profile):
        sessions.append(client.session(f"{prefix}-{len(sessions)}", profile=profile))
        return Tools(sessions[-1])

    yield open_session
    for session in sessions:
        session.close()
