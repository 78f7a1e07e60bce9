"""Whether the libraries of the `web` extra are there, found out without loading them."""

from functools import cache
from importlib.util import find_spec


@cache
def missing_reason(*modules: str) -> str | None:
    if all(map(find_spec, modules)):
        return None
    return "The worker lacks the extra 'web'. Install this package with it, and restart the worker."
