"""Globs as git and ripgrep read them."""

from __future__ import annotations

import re

_TOKEN = re.compile(r"\\.|(?:^|(?<=/))\*\*(?:/|$)|\*+|\[[!^]?\]?[^\]]*\]|.", re.S)


def compile_glob(glob: str, *, braces: bool = True) -> re.Pattern[str]:
    """A pattern for a whole relative path. A glob without a slash matches a name at any depth."""
    braces = braces and glob.count("{") == glob.count("}")
    parts = ["" if "/" in glob else "(?:.*/)?"]
    depth = 0
    for token in _TOKEN.findall(glob.lstrip("/")):
        if braces and (token == "{" or (depth and token in ",}")):
            depth += (token == "{") - (token == "}")
            parts.append({"{": "(?:", ",": "|", "}": ")"}[token])
        else:
            parts.append(_translate(token, at_end=glob.endswith("/**") or glob == "**"))
    return re.compile("".join(parts) + r"\Z", re.S)


def _translate(token: str, at_end: bool) -> str:
    if token == "**/":
        return "(?:.*/)?"
    if token.startswith("*"):
        return ".+" if token == "**" and at_end else "[^/]*"
    if token == "?":
        return "[^/]"
    if token.startswith("[") and len(token) > 2:
        negated = token[1] in "!^"
        members = re.sub(r"[\\\[\]^&~|]", r"\\\g<0>", token[1 + negated : -1])
        return f"(?!/)[{'^' * negated}{members}]"
    return re.escape(token[-1] if token.startswith("\\") else token)
