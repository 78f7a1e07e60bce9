"""Checks and encodes the labels by which a gateway finds its sessions."""

import json
from collections.abc import Mapping

from hermes_tasks.common.text import replace_surrogates, shorten
from hermes_tasks.model.errors import ConfigError

MAX_LABELS = 32
MAX_NAME_CHARS = 128
MAX_VALUE_CHARS = 256


def encode_labels(labels: object) -> str:
    """Return labels as JSON, which is the same for equal labels. Raise `ConfigError` if they are invalid."""
    if not isinstance(labels, Mapping):
        raise ConfigError(f"labels must be a mapping of names to values, not {type(labels).__name__}.")
    if len(labels) > MAX_LABELS:
        raise ConfigError(f"A session can have at most {MAX_LABELS} labels.")
    for name, value in labels.items():
        if not (isinstance(name, str) and name and "=" not in name and _is_text(name, MAX_NAME_CHARS)):
            raise ConfigError(
                f"The label name {shorten(repr(name))} is invalid. A name is UTF-8 text of 1 to "
                f"{MAX_NAME_CHARS} characters, with no '=' or NUL."
            )
        if not isinstance(value, str):
            raise ConfigError(f"The label '{shorten(name)}' must be a str, not {type(value).__name__}.")
        if not _is_text(value, MAX_VALUE_CHARS):
            raise ConfigError(
                f"The label '{shorten(name)}' must be UTF-8 text of at most {MAX_VALUE_CHARS} characters, "
                "with no NUL."
            )
    return json.dumps(dict(labels), ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def _is_text(text: str, max_chars: int) -> bool:
    return len(text) <= max_chars and "\0" not in text and text == replace_surrogates(text)
