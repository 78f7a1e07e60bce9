"""A simple command after expansion, and the markers that stand for text which is not known in advance."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

# Markers are private-use characters, so they can be embedded in a word and passed through pipes, variables
# and files like any other text.
UNKNOWN = "\ue000"
DOWNLOADED = "\ue001"
"""Text that comes from the network."""
MANY = "\ue002"
"""Any number of file names or process ids, as from `xargs`, `find` or `pgrep`."""
OUR_PROCESS = "\ue003"
"""The process id of the gateway, a worker or the guest."""
INPUT = "\ue006"
"""A command's standard input before it has been fetched, to find out whether the findings depend on it."""
SETUP_CODE = f"_={UNKNOWN} "
"""The shell code that a tool prints to set itself up, as `pyenv init -` does."""
GENERATED = UNKNOWN * 2
"""Text that the command decodes or computes. Unlike an existing script, nobody can have reviewed it."""
ONE_PROCESS = f"pid{UNKNOWN}"
"""The id of the process that listens on one port."""
HOME = "/home/user"
"""Stands for the home folder, whose real path the guard does not know."""
MAX_VALUE_CHARS = 4096
"""A longer variable or path becomes unknown, so that doubling one repeatedly cannot exhaust memory."""
MAX_CODE_CHARS = 2 * 1024 * 1024
"""Longer text is analysed only if it is nearly all data, such as a here-document."""
_MAX_SAMPLES = 8


class TooDeepError(Exception):
    """The text is too long or too deeply nested to be analysed completely."""


def is_known(text: str) -> bool:
    return not (UNKNOWN in text or DOWNLOADED in text or MANY in text or OUR_PROCESS in text)


def extract_markers(text: str) -> str:
    """Return the markers in `text`. They are all that remains known when the text is cut or edited."""
    return "".join(it for it in (UNKNOWN, DOWNLOADED, MANY, OUR_PROCESS) if it in text)


def sample_paths(names: list[str]) -> list[str]:
    """Return the few names that are most worth checking individually: the shortest absolute paths."""
    return sorted(dict.fromkeys(it for it in names if it.startswith("/")), key=len)[:_MAX_SAMPLES]


def expand_home(path: str) -> str:
    return re.sub(r"^~(?=/|$)", HOME, path)


def resolve_path(path: str, cwd: str) -> str:
    path = posixpath.normpath(posixpath.join(cwd, path))
    return "/" + path.lstrip("/") if path.startswith("//") else path


@dataclass(frozen=True)
class ExpandedCommand:
    """A program name and its arguments after expansion, which can be read as options and operands."""

    program: str
    arguments: list[str]
    stdin: str = ""
    cwd: str = ""
    """The directory that it runs in. Empty means the session's directory."""
    valued: frozenset[str] = frozenset()
    """The program's options that take a value."""

    @property
    def flags(self) -> dict[str, str]:
        """Each option with its value, or with "" if it has none. `-rf` counts as `-r` and `-f`."""
        return self._parts[0]

    @property
    def operands(self) -> list[str]:
        return self._parts[1]

    def option_values(self, *flags: str) -> list[str]:
        return [self.flags[flag] for flag in flags if flag in self.flags]

    def after_options(self, operands: int = 0) -> list[str]:
        """Return the words after the leading options and `operands` operands: what a wrapper would run."""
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
        """Add the option at `index` to `flags`, and return how many words it takes up."""
        word, following = self.arguments[index], "".join(self.arguments[index + 1 : index + 2])
        if word.startswith("--") or word in self.valued:
            name, equals, value = word.partition("=")
            takes_next = name in self.valued and not equals
            flags[name] = following if takes_next else value
            return 2 if takes_next else 1
        for position, letter in enumerate(word[1:], 2):
            if f"-{letter}" in self.valued:
                flags[f"-{letter}"] = word[position:] or following
                return 1 if word[position:] else 2
            flags[f"-{letter}"] = ""
        return 1
