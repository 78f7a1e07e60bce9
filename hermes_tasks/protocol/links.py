"""Decides which symlinks a download may create on the gateway's machine.

A transfer never follows such a link, but the gateway's own code will. If a model could make `report.txt` a
link to `/proc/self/environ` or to another user's download, the gateway would hand that over as the report.
"""

from __future__ import annotations

import os
import re

_SOFTWARE = re.compile(
    r"(/usr(/local)?)?/(s?bin|lib(32|64|exec)?|share|include)/.+|/.*/bin/(python|pypy)[\d.]*t?|/dev/null"
)
"""Installed programs and libraries, and a Python interpreter wherever it is installed."""


def make_safe(text: str, location: str, source: str, target: str) -> str | None:
    """Return the text for a symlink at `location` within `target`, the copy of `source`, or None to skip it.

    No link that is kept leads to a folder outside the copy, so links cannot be combined to reach one.
    """
    parts = [it for it in text.split("/") if it not in ("", ".")]
    ups = parts.count("..")
    if ".." in parts[ups:]:  # after a name, which may be another symlink, `..` could lead anywhere
        return None
    if not text.startswith("/"):
        return text if ups <= location.count("/") else None
    if ups:
        return None
    path = "/" + "/".join(parts)
    top = "/" + "".join(parts[:1])
    is_on_this_machine = os.path.lexists(top) or (target + "/").startswith(top + "/")
    if _is_software(path) or not is_on_this_machine:
        return text
    if source and (path + "/").startswith(source + "/"):
        inside = path[len(source) :] or "/"
        return os.path.relpath(inside, os.path.dirname("/" + location))
    return None


def _is_software(path: str) -> bool:
    """Return whether `path` names a file of installed software, which this machine need not have."""
    return bool(
        _SOFTWARE.fullmatch(path) and _SOFTWARE.fullmatch(os.path.realpath(path)) and not os.path.isdir(path)
    )
