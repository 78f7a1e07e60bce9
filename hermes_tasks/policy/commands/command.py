"""One simple command, with its words as far as they can be known before it runs."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

# Private-use characters, which stand in a word for text that is not known.
UNKNOWN = "\ue000"
DOWNLOADED = "\ue001"
MANY = "\ue002"
"""Any number of names, as from `xargs`, `find` or `pgrep`."""
OUR_PROCESS = "\ue003"
"""The id of the gateway, a worker or the guest."""
SETUP_CODE = f"_={UNKNOWN} "
"""Stands for the shell code that a tool prints to set itself up, as `pyenv init -` does."""
GENERATED = UNKNOWN * 2
"""Text that was decoded or computed on the spot. Unlike an existing script, nobody can have read it."""
ONE_PROCESS = f"pid{UNKNOWN}"
"""The id of what listens on one port."""
HOME = "/home/user"
MAX_VALUE_CHARS = 4096
"""Of a variable or path that is followed, so that doubling one again and again costs nothing."""
MAX_CODE_CHARS = 2 * 1024 * 1024
"""Longer text would hold the worker up, so it is followed only if it is nearly all data."""
_MAX_SAMPLES = 8


class TooDeepError(Exception):
    """The text is too long or too deeply nested to be followed to its end."""


def is_known(text: str) -> bool:
    return not (UNKNOWN in text or DOWNLOADED in text or MANY in text or OUR_PROCESS in text)


def extract_markers(text: str) -> str:
    """Returns what is known of the unknown parts of `text`, which still holds when it is cut or edited."""
    return "".join(it for it in (UNKNOWN, DOWNLOADED, MANY, OUR_PROCESS) if it in text)


def sample_paths(names: list[str]) -> list[str]:
    """Returns the names worth trying one by one: the absolute paths that are nearest to the root."""
    return sorted(dict.fromkeys(it for it in names if it.startswith("/")), key=len)[:_MAX_SAMPLES]


def expand_home(path: str) -> str:
    return re.sub(r"^~(?=/|$)", HOME, path)


def resolve_path(path: str, cwd: str) -> str:
    path = posixpath.normpath(posixpath.join(cwd, path))
    return "/" + path.lstrip("/") if path.startswith("//") else path


@dataclass(frozen=True)
class ExpandedCommand:
    program: str
    arguments: list[str]
    stdin: str = ""
    cwd: str = ""
    """Empty for the session's own directory."""
    valued: frozenset[str] = frozenset()
    """Its options that take the next word as their value."""

    @property
    def flags(self) -> dict[str, str]:
        """Its options, each with its value if it has one. `-rf` is `-r` and `-f`."""
        return self._parts[0]

    @property
    def operands(self) -> list[str]:
        return self._parts[1]

    def option_values(self, *flags: str) -> list[str]:
        return [self.flags[flag] for flag in flags if flag in self.flags]

    def after_options(self, operands: int = 0) -> list[str]:
        """Returns the words after its leading options and so many operands: what a wrapper runs."""
        index = 0
        while index < len(self.arguments):
            word = self.arguments[index]
            if word.startswith("-"):
                index += self._read_option(index, {})
            elif operands:
                operands, index = operands - 1, index + 1
            else:
                break
        return self.arguments[index:]

    @cached_property
    def _parts(self) -> tuple[dict[str, str], list[str]]:
        flags: dict[str, str] = {}
        operands, index = [], 0
        while index < len(self.arguments) and (word := self.arguments[index]) != "--":
            if word.startswith("-") and word != "-":
                index += self._read_option(index, flags)
            else:
                operands.append(word)
                index += 1
        return flags, operands + self.arguments[index + 1 :]

    def _read_option(self, index: int, flags: dict[str, str]) -> int:
        """Adds one option to `flags`, and returns how many words it took."""
        word, following = self.arguments[index], "".join(self.arguments[index + 1 : index + 2])
        if word.startswith("--") or word in self.valued:
            name, equals, value = word.partition("=")
            takes_next = name in self.valued and not equals
            flags[name] = following if takes_next else value
            return 1 + takes_next
        for position, letter in enumerate(word[1:], 2):
            if f"-{letter}" in self.valued:
                flags[f"-{letter}"] = word[position:] or following
                return 1 if word[position:] else 2
            flags[f"-{letter}"] = ""
        return 1
