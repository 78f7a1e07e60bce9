"""The report that a crashed guest leaves in its folder, for a worker to log later."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

MAX_CHARS = 8000
_HEADING = b"Fatal Python error: "  # faulthandler starts its reports with the same words


def encode_report(text: str) -> bytes:
    return _HEADING + text.encode("utf-8", "backslashreplace")


def read_crash(home: str) -> str:
    """Return the crash report from the `log` file in a guest's folder, or else an empty string."""
    with suppress(OSError):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(os.path.join(home, "log"), flags), "rb") as log:
            status = os.fstat(log.fileno())
            if stat.S_ISREG(status.st_mode):
                log.seek(max(0, status.st_size - 8 * MAX_CHARS))
                return log.read(8 * MAX_CHARS).partition(_HEADING)[2].decode("utf-8", "replace")
    return ""
