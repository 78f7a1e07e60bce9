"""Reports the guest's own crashes and errors, for the worker's log."""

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
    """Raised in the guest when it receives SIGTERM, SIGINT or SIGHUP."""


def raise_stop_signal(signum: int, _frame: object) -> None:
    raise StopSignalError(f"It was killed by {signal.Signals(signum).name}.")


def describe(error: BaseException) -> str:
    if isinstance(error, StopSignalError):
        return str(error)
    import traceback  # imported here, because it would slow every start

    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def redact_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret in `text`, and then shorten the text.

    Shortening first could cut a secret in two, and the worker's masks would not recognise the parts.
    """
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[secret]").replace(repr(secret)[1:-1], "[secret]")
    half = MAX_CHARS // 2 - 10
    return text if len(text) <= MAX_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"


class CrashLog:
    """The guest's original standard error, where a crash is recorded if no worker receives the report."""

    def __init__(self) -> None:
        self.fd = os.dup(2)
        faulthandler.enable(self.fd)
        os.register_at_fork(after_in_child=faulthandler.disable)  # a child reuses the descriptor's number

    def write(self, text: str) -> None:
        with suppress(OSError):
            os.write(self.fd, encode_report(text))


def wait_with_report(text: str, home: str, seconds: float) -> None:
    """Write the report into `home`, and sleep so that the container lasts until a worker has read it."""
    with open(os.path.join(home, "log"), "xb") as log:
        log.write(encode_report(text))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for name in os.listdir("/dev/fd"):  # close the listener, so that no worker tries to attach
        with suppress(OSError):
            os.close(int(name))
    time.sleep(seconds)
