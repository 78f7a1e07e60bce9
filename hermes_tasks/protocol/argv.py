"""Writes an argument list as a line of bash, and reads it back.

The line is the only form in which `exec` sends a list, so the guard, the hooks and an approver see exactly
what the guest runs. It is UTF-8 text even if the arguments are not.
"""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable

_PLAIN = r"[A-Za-z0-9_@%+=:,./-]+"
_PIECE = re.compile(rf"({_PLAIN})|'([^']*)'|\\(')|\$'((?:\\x[0-9a-f]{{2}})+)'|( )")
_UNQUOTABLE = re.compile("('|[\udc80-\udcff]+)")


def join_argv(argv: Iterable[bytes]) -> str:
    """Return the line that bash would split into `argv`."""
    words = [it.decode("utf-8", "surrogateescape") for it in argv]
    # Unquoted, a program's name with `=` in it would be an assignment.
    return " ".join(_quote(it, always=not index and "=" in it) for index, it in enumerate(words))


def split_argv(line: str) -> list[bytes]:
    """Return the arguments in a line from `join_argv`. Raise `ValueError` for any other syntax."""
    argv, position = [bytearray()], 0
    while position < len(line):
        piece = _PIECE.match(line, position)
        if piece is None:
            raise ValueError("The command is not a quoted list of arguments.")
        if piece[5]:
            argv.append(bytearray())
        elif piece[4]:
            argv[-1] += bytes.fromhex(piece[4].replace("\\x", ""))
        else:
            argv[-1] += (piece[1] or piece[2] or piece[3] or "").encode()
        position = piece.end()
    return list(map(bytes, argv))


def _quote(word: str, *, always: bool) -> str:
    if not always and re.fullmatch(_PLAIN, word):
        return word
    return "".join(map(_quote_piece, filter(None, _UNQUOTABLE.split(word)))) or "''"


def _quote_piece(piece: str) -> str:
    if piece == "'":
        return "\\'"
    if _UNQUOTABLE.match(piece):
        return "$'\\x" + piece.encode("utf-8", "surrogateescape").hex(" ").replace(" ", "\\x") + "'"
    return f"'{piece}'"
