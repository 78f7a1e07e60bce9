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

LONGEST_LINE = 16_384
_INHERITED = re.compile(r"PATH|HOME|USER|LOGNAME|LANG|LC_[A-Z]+|TERM|SHELL|TMPDIR|TZ|XDG_\w+")
_START = f"import sys; sys.path.append(sys.argv.pop(1)); from {__package__}.subreaper import main; main()"
logger = logging.getLogger(__name__)


def kept(*argv: str) -> list[str]:
    """The command that runs `argv` under a keeper."""
    return [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[3]), *argv]


def variables(own: Mapping[str, str]) -> dict[str, str]:
    """No secret of the worker's, or of another source's."""
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    # Programs differ in which spelling of a proxy variable they prefer, so the source's own replaces both.
    replaced = {name.lower() for name in own}
    proxy = {name: value for name, value in proxies().items() if name.lower() not in replaced}
    return inherited | certificates() | proxy | dict(own)


class ProcessHandle:
    def __init__(self, label: str, on_end: Callable[[str], object]) -> None:
        """`stderr` is for the keeper. Close it once that has been started."""
        self._socket, self.stderr = socket.socketpair()
        threading.Thread(target=self._listen, args=(label, on_end), name="source-log", daemon=True).start()

    def cut(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _listen(self, label: str, on_end: Callable[[str], object]) -> None:
        last_words: deque[str] = deque(maxlen=2)
        with (
            suppress(OSError),
            self._socket,
            self._socket.makefile(encoding="utf-8", errors="replace") as lines,
        ):
            while line := lines.readline(LONGEST_LINE):
                if text := shorten(line.strip(), LONGEST_LINE):
                    logger.info("%s: %s", label, text)
                    last_words.appendleft(text)
        on_end(" It last wrote: ".join(last_words) or "Its keeper was killed.")
