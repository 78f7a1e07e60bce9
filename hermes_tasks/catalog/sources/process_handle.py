"""Runs an MCP server or a plugin host under a subreaper. `subreaper.py` is the other end."""

import logging
import os
import re
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from hermes_tasks.common.text import shorten
from hermes_tasks.config.network import certificates, proxies

MAX_LINE_CHARS = 16_384
_INHERITED = re.compile(r"PATH|HOME|USER|LOGNAME|LANG|LC_[A-Z]+|TERM|SHELL|TMPDIR|TZ|XDG_\w+")
_START_SUBREAPER = (
    f"import sys; sys.path.append(sys.argv.pop(1)); from {__package__}.subreaper import main; main()"
)
logger = logging.getLogger(__name__)


def under_subreaper(*argv: str) -> list[str]:
    """Return the command line that runs `argv` under a subreaper."""
    return [sys.executable, "-I", "-S", "-c", _START_SUBREAPER, str(Path(__file__).parents[3]), *argv]


def build_environment(own: Mapping[str, str]) -> dict[str, str]:
    """Return a source's environment variables: its `own`, and a few harmless ones of the worker's.

    The worker's secrets and those of other sources are not inherited.
    """
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    # Programs differ in which spelling of a proxy variable they prefer, so the source's own replaces both.
    replaced = {name.lower() for name in own}
    proxy = {name: value for name, value in proxies().items() if name.lower() not in replaced}
    return inherited | certificates() | proxy | dict(own)


class ProcessHandle:
    """Kills a source's process, logs its stderr, and calls `on_exit` with the reason when it ends.

    Pass the `stderr` socket to the subreaper as its standard error, and close it once that has started.
    """

    def __init__(self, label: str, on_exit: Callable[[str], object]) -> None:
        self._socket, self.stderr = socket.socketpair()
        threading.Thread(
            target=self._read_stderr, args=(label, on_exit), name="source-log", daemon=True
        ).start()

    def kill(self) -> None:
        """Half-close the socket, which tells the subreaper to kill the process and its descendants."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _read_stderr(self, label: str, on_exit: Callable[[str], object]) -> None:
        last_lines: deque[str] = deque(maxlen=2)
        with (
            suppress(OSError),
            self._socket,
            self._socket.makefile(encoding="utf-8", errors="replace") as lines,
        ):
            while line := lines.readline(MAX_LINE_CHARS):
                if text := shorten(line.strip(), MAX_LINE_CHARS):
                    logger.info("%s: %s", label, text)
                    last_lines.appendleft(text)
        on_exit(" It last wrote: ".join(last_lines) or "Its parent process was killed.")
