"""Reads Flower's own options and variables, with defaults that expose nothing to other hosts."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from flower import command
from tornado.options import Error, options

from hermes_tasks.common.text import suggest
from hermes_tasks.model.errors import ConfigError

LOOPBACK = "127.0.0.1"
_COLUMNS = "name,uuid,state,kwargs,result,received,runtime,worker"


def configure(arguments: Sequence[str], default_login: str, *, stays_local: bool = False) -> Any:
    """Return Flower's options, with `default_login` if they set no login.

    Unless an address is given, Flower listens on loopback. If the operator has set a login it listens on
    every interface instead, except with `stays_local`.
    """
    options.tasks_columns = _COLUMNS
    options.enable_events = False  # task events would slow each call, and the records have more
    options.logging = "warning"
    try:
        command.apply_env_options()
        command.apply_options("flower", list(_normalize_arguments(arguments)))
    except (Error, ValueError, OSError) as error:
        raise ConfigError(f"An option of Flower's, or a FLOWER_* variable, is wrong: {error}") from None
    # An empty variable gives an empty entry, which Flower would treat as a login.
    options.basic_auth = list(filter(None, options.basic_auth or []))
    if not all(all(login.partition(":")) for login in options.basic_auth):
        raise ConfigError("Flower's basic_auth must be USER:PASSWORD, with neither empty.")
    if not all(login.isascii() for login in options.basic_auth):
        raise ConfigError("Flower's basic_auth must be ASCII, since Flower cannot check any other login.")
    has_login = options.basic_auth or options.auth
    if not options.address and (stays_local or not has_login):
        options.address = LOOPBACK
    if not has_login:
        options.basic_auth = [default_login]
    if not 0 <= options.port <= 65535:
        raise ConfigError("Flower's port must be from 0 to 65535.")
    command.extract_settings()
    command.setup_logging()
    # Flower warns about each inspection that no worker answers, which is normal when they start together.
    logging.getLogger("flower.inspector").addFilter(lambda it: it.msg != "Inspect method %s failed")
    return options


def _normalize_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the arguments as `--name=value`, and raise `ConfigError` for an unknown option.

    Flower reads only that form, and silently ignores options that it does not know, such as a misspelt login.
    """
    known = {name.replace("-", "_"): value for name, value in options.as_dict().items()}
    words = iter(arguments)
    for word in words:
        flag, has_value, _ = word.partition("=")
        if not flag.startswith("-"):
            raise ConfigError("Flower takes only options, such as --port=5555.")
        if (name := flag.lstrip("-").replace("-", "_")) not in known:
            raise ConfigError(f"Flower has no option {flag}. {suggest(name, known)}")
        is_whole = has_value or isinstance(known[name], bool) or name == "help"
        if not is_whole and (value := next(words, None)) is None:
            raise ConfigError(f"Flower's option {flag} needs a value.")
        yield word if is_whole else f"{flag}={value}"
