"""The worker's end of a keeper: the way to kill its process, and to learn that it has ended and why."""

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
    """The command that runs `argv` under a keeper."""
    return [sys.executable, "-I", "-S", "-c", _START_SUBREAPER, str(Path(__file__).parents[3]), *argv]


def build_environment(own: Mapping[str, str]) -> dict[str, str]:
    """No secret of the worker's, or of another source's."""
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    # Programs differ in which spelling of a proxy variable they prefer, so the source's own replaces both.
    replaced = {name.lower() for name in own}
    proxy = {name: value for name, value in proxies().items() if name.lower() not in replaced}
    return inherited | certificates() | proxy | dict(own)


class ProcessHandle:
    def __init__(self, label: str, on_exit: Callable[[str], object]) -> None:
        """`stderr` is for the keeper. Close it once that has been started."""
        self._socket, self.stderr = socket.socketpair()
        threading.Thread(
            target=self._read_stderr, args=(label, on_exit), name="source-log", daemon=True
        ).start()

    def kill(self) -> None:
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
        on_exit(" It last wrote: ".join(last_lines) or "Its keeper was killed.")
