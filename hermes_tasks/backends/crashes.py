"""Puts what is known of a guest's failure in the worker's log."""

import logging
import signal
from contextlib import suppress

from hermes_tasks.common.text import escape_unprintable, replace_surrogates
from hermes_tasks.masking.masker import Masker

MAX_CHARS = 8000
MAX_LINES = 200
logger = logging.getLogger(__name__)


def log_guest_error(environment_id: str, text: object, *, is_fatal: bool, mask: Masker | None = None) -> None:
    """Logs a guest's report, if there is one. Each line is marked, so none can pass for the worker's own."""
    if not (text and isinstance(text, str)):
        return
    masked = (mask or Masker({}))(replace_surrogates(text[: 4 * MAX_CHARS]))
    lines = masked[:MAX_CHARS].rstrip().split("\n")
    if len(lines) > MAX_LINES:
        lines[MAX_LINES // 2 : -MAX_LINES // 2] = ["[...]"]
    quoted = "".join(f"\n  | {escape_unprintable(line)}" for line in lines)
    what = "crashed" if is_fatal else "had an error, and goes on"
    logger.error("The guest of the environment %s %s:%s", environment_id, what, quoted)


def log_guest_exit(environment_id: str, code: int) -> None:
    """Logs the signal behind an exit code, if there is one. A launcher passes it on with 128 added."""
    with suppress(ValueError):
        name = signal.Signals(-code if code < 0 else code - 128).name
        logger.error("The guest of the environment %s was killed by %s.", environment_id, name)
