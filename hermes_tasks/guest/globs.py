"""Glob patterns, with the syntax of git and ripgrep."""

from __future__ import annotations

import re

_TOKEN = re.compile(r"\\.|(?:^|(?<=/))\*\*(?:/|$)|\*+|\[[!^]?\]?[^\]]*\]|.", re.S)


def compile_glob(glob: str, *, braces: bool = True) -> re.Pattern[str]:
    """Compile a glob to match a whole relative path. A glob without a slash matches a name at any depth."""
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
        members = re.sub(r"[\\\[\]^&~|]", r"\\\g<0>", token[2:-1] if negated else token[1:-1])
        return f"(?!/)[^{members}]" if negated else f"(?!/)[{members}]"
    return re.escape(token[-1] if token.startswith("\\") else token)


class GlobFilter:
    """Selects files by globs like `rg -g`. A glob with a leading `!` excludes, and all others must match."""

    def __init__(self, globs: list[str], folder: str) -> None:
        """`folder` is the search path as it was given. A glob may be relative to it, or may start with it."""
        self._prefixes = {"", "" if folder == "." or folder.startswith("/") else folder + "/"}
        self._includes: list[re.Pattern[str]] = []
        self._excludes: list[tuple[re.Pattern[str], bool]] = []
        self.selects_hidden = False
        for glob in globs:
            bare = re.sub(r"^!?(?:\./)?", "", glob)
            if glob.startswith("!"):
                self._excludes.append((compile_glob(bare.rstrip("/")), bare.endswith("/")))
            else:
                self._includes.append(compile_glob(bare))
                self.selects_hidden |= bool(re.search(r"(^|/)\.(?!\./)", bare))

    def decide(self, name: str, is_folder: bool) -> bool | None:
        """Return True to include a path, False to exclude it, or None if the globs do not decide."""
        if any(
            self._matches(it, name) for it, only_folders in self._excludes if is_folder or not only_folders
        ):
            return False
        if is_folder or not self._includes:
            return None
        return all(self._matches(pattern, name) for pattern in self._includes)

    def _matches(self, pattern: re.Pattern[str], name: str) -> bool:
        return any(pattern.match(prefix + name) for prefix in self._prefixes)
