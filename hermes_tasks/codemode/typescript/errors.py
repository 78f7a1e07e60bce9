"""The error for a program that cannot be converted to JavaScript."""


class UnerasableError(Exception):
    """The program has a syntax error, or uses TypeScript that cannot be erased.

    `may_be_javascript` is true if parsing failed. The engine may still accept the source as plain JavaScript.
    """

    def __init__(self, message: str, line: int, may_be_javascript: bool = False) -> None:
        super().__init__(message, line, may_be_javascript)
        self.message = message
        self.line = line
        self.may_be_javascript = may_be_javascript

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}"


def get_line_number(code: bytes, offset: int) -> int:
    return code.count(b"\n", 0, offset) + 1
