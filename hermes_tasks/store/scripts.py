"""Puts a script together from the files in `lua/`. A file's first line may name others that it uses."""

import hashlib
import re
from dataclasses import asdict
from functools import cache
from importlib.resources import files

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.formats import FORMAT

CAUGHT = "@caught"
"""Begins a reply that has the errors which the script caught, and then the script's own reply."""
_HEADER_LINES = 2


@cache
def load_script(name: str, is_full: bool) -> tuple[str, str]:
    """Its SHA-1 and its source. A full Redis refuses the usual form outright, and is then sent the other."""
    *libraries, body = map(_text, _files_of(name))
    timings = ", ".join(f"{name} = {round(seconds * 1000)}" for name, seconds in asdict(TIMINGS).items())
    source = "".join(
        [
            "#!lua flags=allow-oom\n" if is_full else "#!lua\n",
            f"local FORMAT, IS_FULL, TIMINGS_MS = {FORMAT}, {str(is_full).lower()}, {{{timings}}}\n",
            *libraries,
            f"local reply = (function() {body}end)()\n",
            "isolated(epilogue)\n",
            f"return #caught > 0 and {{'{CAUGHT}', caught, reply or false}} or reply",
        ]
    )
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source


def add_file_names(name: str, message: str) -> str:
    """Turns the line numbers in a script's error into those of the files that it was put together from."""

    def place(found: re.Match[str]) -> str:
        line = int(found[1]) - _HEADER_LINES
        for file in _files_of(name):
            if line <= (length := _text(file).count("\n")):
                return f"{file}.lua:{line}"
            line -= length
        return found[0]

    return re.sub(r"@?user_script:(\d+)", place, re.sub(r" script: \w+, on", ", at", message))


def _files_of(name: str) -> list[str]:
    return list(dict.fromkeys(["lib/isolation", "lib/common", *_with_what_it_uses(f"scripts/{name}")]))


def _with_what_it_uses(name: str) -> list[str]:
    used = _text(name).partition("\n")[0].partition("-- uses:")[2].split()
    return [*(part for library in used for part in _with_what_it_uses(f"lib/{library}")), name]


@cache
def _text(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")
