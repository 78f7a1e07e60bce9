"""The secrets that a guest has been given. The guest and its worker each keep a copy, by the same rule."""

from __future__ import annotations

MAX_SECRETS = 1000
MAX_SECRET_CHARS = 1024 * 1024


def merge_secrets(known: dict[str, str], given: dict[str, str]) -> dict[str, str]:
    """Return both maps of values to names as one. Past the limits, the values given longest ago are dropped.

    The limits matter because a gateway can give a session a new token with every call.
    """
    merged = [*(it for it in known.items() if it[0] not in given), *given.items()][-MAX_SECRETS:]
    size = sum(len(value) for value, _ in merged)
    while size > MAX_SECRET_CHARS:
        size -= len(merged.pop(0)[0])
    return dict(merged)
