"""Sets up a service's log, as text or JSON, and masks secrets in it whichever library writes them."""

import copy
import json
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from hermes_tasks.masking.masker import Masker
from hermes_tasks.masking.secret_assignments import find_assigned_secrets

call_log = logging.getLogger("hermes_tasks.calls")
"""Logs each call's start and end, with details in `extra={"fields": ...}`. Only a JSON log has them."""
# This keeps the secrets of earlier configurations too, since calls that began under one may still run.
_secrets: dict[str, str] = {}
# Sessions come and go without limit, so their secrets are kept only while one of their calls runs.
_running_call_secrets: dict[object, Mapping[str, str]] = {}
_call_id: ContextVar[str | None] = ContextVar("call_id", default=None)


class CallLogContext:
    """A context manager that adds a call's id to whatever this thread logs within it."""

    def __init__(self, call_id: str) -> None:
        self._call_id = call_id

    def __enter__(self) -> None:
        self._before = _call_id.set(self._call_id)

    def __exit__(self, *_: object) -> None:
        _call_id.reset(self._before)


class _MaskingFormatter(logging.Formatter):
    """Masks the text that another formatter produces."""

    def __init__(self, plain: logging.Formatter) -> None:
        super().__init__()
        self.plain = plain
        self._mask = Masker(_secrets).also_masking(find_assigned_secrets)

    def format(self, record: logging.LogRecord) -> str:
        return _with_call_secrets(self._mask)(self.plain.format(record))


class _JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object.

    It masks each value before encoding it. Afterwards, an escape sequence could hide a secret from the
    masker, or a mask could cut an escape sequence in two.
    """

    def __init__(self) -> None:
        super().__init__()
        self._mask = Masker(_secrets).also_masking(find_assigned_secrets)

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "call_id": _call_id.get(),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        mask = _with_call_secrets(self._mask)
        return json.dumps(
            {name: mask(it) if isinstance(it, str) else it for name, it in line.items() if it is not None}
        )


def start_logging(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler])
    logging.getLogger("hermes_tasks").setLevel(logging.INFO)
    call_log.setLevel(logging.INFO if as_json else logging.WARNING)
    # Send warnings and uncaught exceptions through the log. Python would print them unmasked.
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda it: _log_uncaught(it.exc_type, it.exc_value, it.exc_traceback)


def mask_in_logs(*secrets: Mapping[str, str]) -> None:
    """Mask these secrets in all later log output. Each mapping goes from a secret to its name."""
    for each in secrets:
        _secrets.update(each)
    for handler in logging.getLogger().handlers:
        old = handler.formatter or logging.Formatter()
        if isinstance(old, _JsonFormatter):
            handler.setFormatter(_JsonFormatter())
        else:
            handler.setFormatter(_MaskingFormatter(old.plain if isinstance(old, _MaskingFormatter) else old))


@contextmanager
def masked_in_logs(secrets: Mapping[str, str]) -> Iterator[None]:
    """Mask a call's own secrets in whatever any thread logs until the block ends."""
    key = object()
    _running_call_secrets[key] = secrets
    try:
        yield
    finally:
        del _running_call_secrets[key]


def _with_call_secrets(masker: Masker) -> Masker:
    if not _running_call_secrets:
        return masker
    extended = copy.copy(masker)
    extended.add(dict(sorted(it for each in list(_running_call_secrets.values()) for it in each.items())))
    return extended


def _log_uncaught(*exc_info: Any) -> None:
    if exc_info[0] is not SystemExit:
        logging.getLogger(__name__).critical("An exception was not caught", exc_info=exc_info)
