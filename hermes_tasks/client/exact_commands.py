"""The client's side of `Session.exec`."""

import io
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hermes_tasks.client.channels import ChannelCall
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.common.text import shorten
from hermes_tasks.model.arguments import MIB
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.model.variables import check_variables
from hermes_tasks.protocol.argv import join_argv
from hermes_tasks.store.calls import MAX_TIMEOUT

Command = str | Sequence[str | bytes | os.PathLike[str] | os.PathLike[bytes]]
MAX_COMMAND_BYTES = 2 * MIB
MAX_OUTPUT_BYTES = 256 * MIB
"""The limit on both streams together, which this process has to hold."""
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExecResult:
    """What a command that `Session.exec` ran has produced."""

    exit_code: int
    """The command's exit code, or 128 plus the number of the signal that killed it."""
    stdout: bytes
    """Everything that the command wrote to its standard output, unchanged."""
    stderr: bytes
    """Everything that the command wrote to its standard error, unchanged."""


class ExecError(HermesTasksError):
    """`Session.exec` was refused, or its command could not finish.

    Attributes:
        result (Result): The call's result. Its `error.code` gives the cause.
        stdout (bytes): The standard output that had arrived, which may be incomplete.
        stderr (bytes): The same for standard error.
    """

    def __init__(self, result: Result, stdout: bytes = b"", stderr: bytes = b"") -> None:
        super().__init__(result.error.message if result.error else result.text)
        self.result = result
        self.stdout = stdout
        self.stderr = stderr

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result, self.stdout, self.stderr)


class _ExecTimeoutError(TimeoutError):
    """A `TimeoutError` with the output so far, like `subprocess.TimeoutExpired`."""

    stdout: bytes
    stderr: bytes


class _TooMuchOutputError(Exception):
    """The guest has sent far more than the limit that it should have enforced."""


async def run_command(
    session: SessionCore,
    concurrency: ConcurrencyBackend,
    command: Command,
    stdin: bytes,
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    user: str | int | None,
    timeout: float | None,
) -> ExecResult:
    """Run a command, and return its exit code and output. See `Session.exec`."""
    if not isinstance(stdin, bytes | bytearray | memoryview):
        raise TypeError(f"stdin must be bytes, not {type(stdin).__name__}.")
    stdin = bytes(stdin)
    arguments = {
        **_encode_command(command),
        "env": None if env is None else check_variables(env),
        "workdir": None if cwd is None else _check_text("cwd", os.fspath(cwd)),
        "user": None if user is None else _check_user(user),
        "timeout": None if timeout is None else _check_timeout(timeout),
        "stdin_bytes": len(stdin) or None,
    }
    request = {
        "command": {name: it for name, it in arguments.items() if it is not None},
        "max_output": MAX_OUTPUT_BYTES,
    }
    call = ChannelCall(session, concurrency, channels=2)
    call.channels[0].write(stdin)
    call.channels[0].write_eof()
    outputs = io.BytesIO(), io.BytesIO()  # unlike a bytearray, these yield their bytes without a copy

    async def step() -> bool:
        moved = sum(output.write(it.read()) for output, it in zip(outputs, call.channels, strict=True))
        if sum(it.tell() for it in outputs) > MAX_OUTPUT_BYTES + 32 * MIB:
            raise _TooMuchOutputError
        return moved > 0

    try:
        result = await call.run("session.exec", request, operation="exec", step=step, timeout=MAX_TIMEOUT)
    except _TooMuchOutputError:
        message = f"The command was cancelled, because its output is over {MAX_OUTPUT_BYTES / MIB:g} MiB."
        result = CallFailedError("limit_exceeded", message, limit="output", started=True).result()
    return _conclude(result, outputs[0].getvalue(), outputs[1].getvalue())


def _conclude(result: Result, stdout: bytes, stderr: bytes) -> ExecResult:
    if result.status == "ok":
        for notice in result.notices:
            logger.warning("%s", shorten(notice, 2000))
        return ExecResult(result.value["exit_code"], stdout, stderr)
    if result.status == "denied":  # a hook may have withheld the result of a command that ran
        raise ExecError(result)
    error = result.error
    if error and error.code == "timeout" and error.details.get("reason") != "queue_timeout":
        timed_out = _ExecTimeoutError(error.message)
        timed_out.stdout, timed_out.stderr = stdout, stderr
        raise timed_out
    raise ExecError(result, stdout, stderr)


def _encode_command(command: Command) -> dict[str, str]:
    if isinstance(command, str):
        _check_size(len(_check_text("The command", command).encode()))
        return {"exec": "shell", "command": command}
    if isinstance(command, bytes | bytearray) or not isinstance(command, Sequence):
        raise TypeError(f"The command must be a str or a list, not {type(command).__name__}.")
    # The environment's encoding is UTF-8, whatever this process's is.
    paths = (os.fspath(it) for it in command)
    argv = [it.encode(errors="surrogateescape") if isinstance(it, str) else it for it in paths]
    if not (argv and argv[0]):
        raise ValueError("The command must start with a program's name.")
    if any(b"\0" in it for it in argv):
        raise ValueError("An argument holds a NUL, which none can. Pass binary data as stdin.")
    _check_size(sum(len(it) + 1 for it in argv))
    return {"exec": "argv", "command": join_argv(argv)}


def _check_size(size: int) -> None:
    if size > MAX_COMMAND_BYTES:
        raise ValueError(f"A command can have at most {MAX_COMMAND_BYTES // MIB} MiB. Pass data as stdin.")


def _check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}.")
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ValueError(f"{name} must be UTF-8 text with no NUL in it.")
    return text


def _check_user(user: str | int) -> str:
    text = _check_text("user", str(user) if type(user) is int else user)
    if not 0 < len(text) < 256:
        raise ValueError("user must be a name or a number, optionally followed by a colon and a group.")
    return text


def _check_timeout(timeout: float) -> float | None:
    if not timeout >= 0:
        raise ValueError("timeout must be a number of seconds that is not negative, or None.")
    return None if math.isinf(timeout) else float(timeout)
