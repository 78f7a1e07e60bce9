"""Checks the environment variables that a gateway gives to a session or to one command."""

import re
from collections.abc import Mapping

MAX_VARIABLES = 500
MAX_BYTES = 64 * 1024
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,254}")
_OWN_PREFIXES = ("HERMES_TASKS_", "CELERY_", "__HERMES_")
# bash acts on these before it reads a command, so they could run code that the guard has not seen.
_SHELL_STARTUP = ("BASH_ENV", "BASHOPTS", "SHELLOPTS")


def check_variables(env: object) -> dict[str, str]:
    """Return `env` as a dict, or raise `ValueError`. No message quotes a value, which may be a secret."""
    if not isinstance(env, Mapping):
        raise ValueError(f"env must be a mapping of names to values, not {type(env).__name__}.")
    size = 0
    for name, value in env.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            shown = name.partition("=")[0][:100] if isinstance(name, str) else name
            raise ValueError(
                f"The name that starts with {shown!r} in env is invalid. A name has up to 255 ASCII letters, "
                "digits and underscores, and does not start with a digit."
            )
        if name.upper().startswith(_OWN_PREFIXES):
            raise ValueError(f"env cannot set {name}, because hermes-tasks reserves that name.")
        if name in _SHELL_STARTUP:
            raise ValueError(f"env cannot set {name}, because it changes how bash starts.")
        if not isinstance(value, str):
            raise ValueError(f"The value of {name} in env must be a str, not {type(value).__name__}.")
        if "\0" in value:
            raise ValueError(f"The value of {name} in env holds a NUL, which no variable can.")
        try:
            size += len(name) + len(value.encode())
        except UnicodeEncodeError:
            raise ValueError(f"The value of {name} in env must be UTF-8 text.") from None
    if len(env) > MAX_VARIABLES or size > MAX_BYTES:
        raise ValueError(
            f"env can have {MAX_VARIABLES} variables, of {MAX_BYTES // 1024} KiB in all. Use a file for more."
        )
    return dict(env)
