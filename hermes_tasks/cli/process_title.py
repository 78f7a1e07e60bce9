"""Hides secrets and a call's JSON arguments from `ps` and /proc, which sessions may be able to read."""

import re
import sys
from collections.abc import Sequence

# Our options, Celery's and Flower's. Flower accepts any number of dashes, and `-` in place of `_`.
_SECRET_OPTION = re.compile(
    r"(-+(?:broker(?:[-_]api)?|result-backend|basic[-_]auth|(?:oauth2|cookie)[-_]secret)(?:=|$)|-q?b(?=\S*://|$))"
)


def hide_secret_options() -> None:
    if (words := redact(sys.orig_argv)) != sys.orig_argv:
        from setproctitle import setproctitle

        setproctitle(" ".join(words).encode(errors="replace").decode())


def redact(argv: Sequence[str]) -> list[str]:
    """Return `argv` with the values of secret options, and any JSON object, replaced by asterisks."""
    words, is_value = [], False
    for word in argv:
        option = None if is_value else _SECRET_OPTION.match(word)
        has_value = option is not None and option[0] != word
        if is_value or word.lstrip().startswith("{"):
            words.append("***")
        elif option and has_value:
            words.append(f"{option[0]}***")
        else:
            words.append(word)
        is_value = option is not None and not has_value and not word.endswith("=")
    return words
