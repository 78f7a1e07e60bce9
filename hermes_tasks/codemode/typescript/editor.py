"""A program and the changes to be made to it, none of which moves a line."""

from tree_sitter import Node

from hermes_tasks.codemode.typescript.errors import UnerasableError, get_line_number

_BLANKS = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


def blank_out(text: bytes) -> bytes:
    return text.translate(_BLANKS)


class SourceEditor:
    def __init__(self, code: bytes) -> None:
        self.code = code
        self._edits: list[tuple[int, int, bytes]] = []

    def text(self, node: Node) -> bytes:
        """Not `node.text`, which is what the parser was shown."""
        return self.code[node.start_byte : node.end_byte]

    def breaks_line(self, start: int, end: int) -> bool:
        return self.code.find(b"\n", start, end) >= 0

    def replace(self, start: int, end: int, text: bytes = b"") -> None:
        self._edits.append((start, end, text))

    def insert(self, offset: int, text: bytes) -> None:
        self.replace(offset, offset, text)

    def blank(self, node: Node, text: bytes = b"") -> None:
        self.replace(node.start_byte, node.end_byte, text)

    def drop(self, node: Node) -> None:
        """The semicolon keeps the neighbours of a statement or member from joining."""
        self.blank(node, b";")

    def error_at(self, node: Node, message: str) -> UnerasableError:
        return UnerasableError(message, get_line_number(self.code, node.start_byte))

    def finish(self) -> bytes:
        parts, done = [], 0
        # At one offset the insertions come first, and then the widest edit, which hides those inside it.
        for start, end, text in sorted(self._edits, key=lambda it: (it[0], it[0] != it[1], -it[1])):
            if start >= done:
                blanks = blank_out(self.code[start:end])
                covered = min(len(text), len(blanks.partition(b"\n")[0]))
                parts += [self.code[done:start], text, blanks[covered:]]
                done = end
        return b"".join([*parts, self.code[done:]])
