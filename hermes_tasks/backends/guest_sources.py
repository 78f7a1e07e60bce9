"""Collects the code that is sent to an environment: the packages `guest` and `protocol`.

Modules are named without the `hermes_tasks.` prefix, as in "guest.main". `guest/loader.py` imports them.
"""

import hashlib
import json
import marshal
import sys
from base64 import b64encode
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from types import CodeType
from typing import Any

_PACKAGES = ("guest", "protocol")


@cache
def get_sources() -> dict[str, str]:
    """Return the source of each module, by name."""
    sources = {}
    for package in _PACKAGES:
        for file in (files("hermes_tasks") / package).iterdir():
            if file.name.endswith(".py") and file.name != "__init__.py":
                sources[f"{package}.{file.name.removesuffix('.py')}"] = file.read_text(encoding="utf-8")
    return sources


@cache
def get_digest() -> str:
    """Return a digest of the sources, which identifies a version of the guest."""
    return hashlib.sha256(json.dumps(get_sources(), sort_keys=True).encode()).hexdigest()[:32]


@cache
def get_bytecode() -> dict[str, str]:
    """Return each module's bytecode in base64, and under "python" the version that it is for.

    Compiling takes most of a guest's start-up time. A guest that runs on the worker's Python can skip it.
    """
    return {"python": sys.version, **{name: _encode_bytecode(name) for name in get_sources()}}


def _encode_bytecode(name: str) -> str:
    loader: Any = getattr(find_spec(f"hermes_tasks.{name}"), "loader", None)
    code = _set_filename(loader.get_code(loader.name), f"<guest {name.rpartition('.')[2]}>")
    return b64encode(marshal.dumps(code)).decode()


def _set_filename(code: CodeType, filename: str) -> CodeType:
    constants = tuple(
        _set_filename(it, filename) if isinstance(it, CodeType) else it for it in code.co_consts
    )
    return code.replace(co_filename=filename, co_consts=constants)
