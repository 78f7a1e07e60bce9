"""Logs what is known about a guest's failure."""

import logging
import signal
from contextlib import suppress

from hermes_tasks.common.text import escape_unprintable, replace_surrogates
from hermes_tasks.masking.masker import Masker

MAX_CHARS = 8000
MAX_LINES = 200
logger = logging.getLogger(__name__)


def log_guest_error(environment_id: str, text: object, *, is_fatal: bool, mask: Masker | None = None) -> None:
    """Log a guest's error report, if any. Each line is quoted, so none can pass for the worker's own."""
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
    """Log the signal that killed a guest, if one did. A wrapper such as bwrap reports it as 128 + N."""
    with suppress(ValueError):
        name = signal.Signals(-code if code < 0 else code - 128).name
        logger.error("The guest of the environment %s was killed by %s.", environment_id, name)
