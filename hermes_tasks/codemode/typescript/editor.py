"""Edits a program's source without changing any line number."""

from tree_sitter import Node

from hermes_tasks.codemode.typescript.errors import UnerasableError, get_line_number

_BLANKS = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


def blank_out(text: bytes) -> bytes:
    """Replace every byte except newlines with a space."""
    return text.translate(_BLANKS)


class SourceEditor:
    """Collects edits at offsets of the original source, and applies them all in `finish`."""

    def __init__(self, code: bytes) -> None:
        self.code = code
        self._edits: list[tuple[int, int, bytes]] = []

    def text(self, node: Node) -> bytes:
        """Return a node's original text. `node.text` would be the parser's input, which may be disguised."""
        return self.code[node.start_byte : node.end_byte]

    def breaks_line(self, start: int, end: int) -> bool:
        return self.code.find(b"\n", start, end) >= 0

    def replace(self, start: int, end: int, text: bytes = b"") -> None:
        """Replace a range with `text`, padded with spaces. The range's newlines are kept."""
        self._edits.append((start, end, text))

    def insert(self, offset: int, text: bytes) -> None:
        self.replace(offset, offset, text)

    def blank(self, node: Node, text: bytes = b"") -> None:
        self.replace(node.start_byte, node.end_byte, text)

    def drop(self, node: Node) -> None:
        """Remove a statement or a member, leaving a semicolon so that its neighbours do not join."""
        self.blank(node, b";")

    def error_at(self, node: Node, message: str) -> UnerasableError:
        return UnerasableError(message, get_line_number(self.code, node.start_byte))

    def finish(self) -> bytes:
        parts, done = [], 0
        # At the same offset, insertions come first, and then the widest edit, which overrides the edits
        # inside it.
        for start, end, text in sorted(self._edits, key=lambda it: (it[0], it[0] != it[1], -it[1])):
            if start >= done:
                blanks = blank_out(self.code[start:end])
                covered = min(len(text), len(blanks.partition(b"\n")[0]))
                parts += [self.code[done:start], text, blanks[covered:]]
                done = end
        return b"".join([*parts, self.code[done:]])
