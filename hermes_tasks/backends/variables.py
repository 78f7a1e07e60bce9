"""Which of the worker's environment variables a command on its machine gets without asking."""

import os
import re

_ALLOWED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TZ|TMPDIR|LANG|LANGUAGE|LC_[A-Z]+|XDG_[A-Z]+_(HOME|DIRS?)"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)


def scrubbed() -> dict[str, str]:
    return {"PATH": os.defpath} | {
        name: value for name, value in os.environ.items() if _ALLOWED.fullmatch(name)
    }
