"""Parses Python source in a process that has several threads."""

import ast
from contextlib import suppress

MAX_ATTEMPTS = 10


def parse_python(code: str) -> ast.Module:
    """Return `ast.parse(code)`.

    Some releases of Python 3.11 and 3.12 count the depth of all threads' parses in one variable, and raise
    `SystemError` if a garbage collection lets another thread parse meanwhile. A lock would not cover the
    parses of other code, such as `traceback`.
    """
    for _ in range(MAX_ATTEMPTS - 1):
        with suppress(SystemError):
            return ast.parse(code)
    return ast.parse(code)
