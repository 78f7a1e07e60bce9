"""Which of the worker's environment variables a command may see."""

import os
import re
import sys
from collections.abc import Iterable

_ALLOWED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TZ|TMPDIR|LANG|LANGUAGE|LC_[A-Z]+|XDG_[A-Z]+_(HOME|DIRS?)"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
_DEFAULTS = {"PATH": os.defpath, "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"}


def scrubbed(passthrough: Iterable[str], broker_url: str) -> dict[str, str]:
    wanted = set(passthrough)
    broker = broker_url.partition("://")[2]  # whichever way its scheme is spelled
    return _DEFAULTS | {
        name: value
        for name, value in os.environ.items()
        if (name in wanted or _ALLOWED.fullmatch(name)) and f"://{broker}" not in value
    }
