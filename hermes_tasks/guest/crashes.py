"""Describes the guest's own failures for the worker's log."""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from contextlib import suppress

from ..protocol.crash_report import MAX_CHARS, encode_report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable


class StopSignalError(BaseException):
    """The guest was told to stop."""


def raise_stop_signal(signum: int, _frame: object) -> None:
    raise StopSignalError(f"It was killed by {signal.Signals(signum).name}.")


def describe(error: BaseException) -> str:
    if isinstance(error, StopSignalError):
        return str(error)
    import traceback  # it would slow every start

    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def redact_secrets(text: str, secrets: Iterable[str]) -> str:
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
            os.write(self._fd, encode_report(text))


def wait_with_report(text: str, home: str, seconds: float) -> None:
    """Keeps a container, which ends with this process, until a worker has read the report from `home`."""
    with open(os.path.join(home, "log"), "xb") as log:
        log.write(encode_report(text))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for name in os.listdir("/dev/fd"):  # so that a worker finds no guest to attach to
        with suppress(OSError):
            os.close(int(name))
    time.sleep(seconds)
