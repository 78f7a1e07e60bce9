"""The guest as it is sent to an environment: source code, which needs no installing."""

import json
from functools import cache
from importlib.resources import files

from hermes_tasks.backends.base import Spec

SILENCE_SECONDS = 10


def command(python: str) -> list[str]:
    return [python, "-I", "-S", "-X", "utf8", "-c", _sources()["loader"]]


def payload(spec: Spec, **settings: object) -> bytes:
    """The line that `command` reads from its standard input."""
    settings |= {
        "secret": spec.secret,
        "silence_seconds": SILENCE_SECONDS,
        "linger_seconds": spec.linger_seconds,
        "python_is_configured": spec.terminal.python is not None,
    }
    return json.dumps({"entry": "server", "sources": _sources(), "settings": settings}).encode() + b"\n"


@cache
def _sources() -> dict[str, str]:
    modules = (file for file in (files("hermes_tasks") / "guest").iterdir() if file.name.endswith(".py"))
    return {file.name.removesuffix(".py"): file.read_text(encoding="utf-8") for file in modules}
