"""Makes names and descriptions from a schema safe to put in source code."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Iterable

MAX_NAME_LENGTH = 40


class NameAllocator:
    """Turns labels into unique type names."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._uses = Counter(reserved)

    def new(self, *labels: str) -> str:
        wanted = name = "_".join(map(_to_type_name, labels))
        while self._uses[name]:
            self._uses[wanted] += 1
            name = f"{wanted}{self._uses[wanted]}"
        self._uses[name] += 1
        return name


def printable_lines(prose: str) -> list[str]:
    """Split text into lines, dropping blank lines and replacing unprintable characters with spaces."""
    cleaned = (
        "".join(it if it.isprintable() else " " for it in line).rstrip()
        for line in inspect.cleandoc(prose).splitlines()
    )
    return [line for line in cleaned if line]


def one_line(prose: str) -> str:
    return " ".join(line.strip() for line in printable_lines(prose))


def escape_unprintable(json_text: str) -> str:
    """Return the same JSON with each unprintable character escaped."""
    return "".join(it if it.isprintable() else json.dumps(it)[1:-1] for it in json_text)


def _to_type_name(label: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", label))
    return (name if name[:1].isalpha() else f"Type{name}")[:MAX_NAME_LENGTH]
