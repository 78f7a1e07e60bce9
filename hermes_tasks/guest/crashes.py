"""Describes the guest's own failures for the worker's log."""

from __future__ import annotations

import faulthandler
import os
import signal
import stat
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable

MAX_CHARS = 8000
_HEADING = b"Fatal Python error: "  # as faulthandler begins its reports


class SignalError(BaseException):
    """The guest was told to stop."""


def raise_signal_error(signum: int, _frame: object) -> None:
    raise SignalError(f"It was killed by {signal.Signals(signum).name}.")


def describe(error: BaseException) -> str:
    if isinstance(error, SignalError):
        return str(error)
    import traceback  # it would slow every start

    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Also shortens the text, which afterwards could leave a part of a secret that no mask knows."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[secret]").replace(repr(secret)[1:-1], "[secret]")
    half = MAX_CHARS // 2 - 10
    return text if len(text) <= MAX_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"


class CrashLog:
    """The standard error that the guest was started with, for a crash that no worker hears of."""

    def __init__(self) -> None:
        self._fd = os.dup(2)
        faulthandler.enable(self._fd)
        os.register_at_fork(after_in_child=faulthandler.disable)  # there the number gets another use

    def write(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._fd, _report(text))


def wait_with_report(text: str, home: str, seconds: float) -> None:
    """Keeps a container, which ends with this process, until a worker has read the report from `home`."""
    with open(os.path.join(home, "log"), "xb") as log:
        log.write(_report(text))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for name in os.listdir("/dev/fd"):  # so that a worker finds no guest to attach to
        with suppress(OSError):
            os.close(int(name))
    time.sleep(seconds)


def _report(text: str) -> bytes:
    return _HEADING + text.encode("utf-8", "backslashreplace")


def read_crash(home: str) -> str:
    """Returns the report of a crash from the `log` in a guest's folder, or an empty text."""
    with suppress(OSError):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(os.path.join(home, "log"), flags), "rb") as log:
            status = os.fstat(log.fileno())
            if stat.S_ISREG(status.st_mode):
                log.seek(max(0, status.st_size - 8 * MAX_CHARS))
                return log.read(8 * MAX_CHARS).partition(_HEADING)[2].decode("utf-8", "replace")
    return ""
