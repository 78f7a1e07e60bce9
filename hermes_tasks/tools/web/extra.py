"""Checks that the `web` extra is installed, without importing its libraries."""

from functools import cache
from importlib.util import find_spec


@cache
def missing_reason(*modules: str) -> str | None:
    """Return a message for the model if any of the modules is missing."""
    if all(map(find_spec, modules)):
        return None
    return "The worker lacks the extra 'web'. Install this package with it, and restart the worker."
