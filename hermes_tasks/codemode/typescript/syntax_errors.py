"""Locates a syntax error, and describes it in a way that helps a model to fix it."""

import re

from tree_sitter import LogType, Node, Parser

from hermes_tasks.codemode.typescript.errors import UnerasableError, get_line_number
from hermes_tasks.codemode.typescript.grammar import TSX, TYPESCRIPT, Token, parse, tokens

MARKDOWN_FENCE_MESSAGE = "Send the code alone, without a Markdown fence (```) around it."
ACCESSOR_MESSAGE = "`accessor` is not supported. Write a plain field, or a getter and a setter."
JSX_MESSAGE = "JSX is not supported. Build a string or a plain object instead."

_MARKDOWN_FENCE = re.compile(rb"^```\w*[ ]*$", re.MULTILINE)
_POSITION = re.compile(r"row:(\d+), col:(\d+)")
_TRIVIA = re.compile(rb"(?:\s|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_TOKEN = re.compile(r"[\w$]{1,40}|=>|\.\.\.|.", re.DOTALL)
_CLOSERS = {"(": ")", "[": "]", "{": "}", "${": "}", "`": "`"}


def build_syntax_error(code: bytes, parser_input: bytes, root: Node) -> UnerasableError:
    """Return the error for a tree that has one. `parser_input` is the disguised copy of `code`."""
    offset, message = _find_jsx(parser_input) or _locate_error(code, parser_input, root)
    if (markdown_fence := _MARKDOWN_FENCE.search(code)) and not code.count(b"`", 0, markdown_fence.start()):
        offset, message = markdown_fence.start(), MARKDOWN_FENCE_MESSAGE
    return UnerasableError(message, get_line_number(code, offset), may_be_javascript=True)


def _find_jsx(parser_input: bytes) -> tuple[int, str] | None:
    if (b"</" in parser_input or b"/>" in parser_input) and not (root := parse(parser_input, TSX)).has_error:
        return next(
            ((it.start, JSX_MESSAGE) for it in tokens(root) if it.parent.type.startswith("jsx_")), None
        )
    return None


def _locate_error(code: bytes, parser_input: bytes, root: Node) -> tuple[int, str]:
    parsed_length = _find_parsed_length(parser_input, root)
    trivia = _TRIVIA.match(parser_input, parsed_length)
    offset = trivia.end() if trivia else parsed_length
    before = [it for it in tokens(root) if it.end <= parsed_length]
    if any(
        it.kind in "'\"" and get_line_number(code, it.start) == get_line_number(code, parsed_length)
        for it in before[-2:]
    ):
        return parsed_length, "This string does not end on its line. Close it, or write a line break as \\n."
    if before and code[before[-1].start : before[-1].end] == b"accessor":
        return parsed_length, ACCESSOR_MESSAGE
    unclosed = parser_input.find(b"/*", parser_input.rfind(b"*/") + 1)
    if any(it.start == unclosed for it in before) or offset == unclosed:
        return unclosed, "This comment is never closed."
    opener = _find_unclosed_bracket(before)
    if opener and opener.kind == "`":
        return opener.start, "This template is never closed. Inside one, write a backtick as \\`."
    where = opener and f"the `{opener.kind}` on line {get_line_number(code, opener.start)}"
    token = _TOKEN.match(code[offset : offset + 160].decode(errors="ignore"))
    if token is None:
        reason = f": {where} is never closed" if where else ""
        return len(code.rstrip()), f"Unexpected end of the code{reason}."
    if token[0] in ")]};" and opener and token[0] != _CLOSERS[opener.kind] and token[0] + opener.kind != ";{":
        return offset, f"Unexpected `{token[0]}`: {where} is still open."
    return offset, f"Unexpected `{token[0]}`."


def _find_parsed_length(parser_input: bytes, root: Node) -> int:
    """Return the offset up to which the input parsed.

    Only the parser's log shows this. In the tree, an error node can begin many lines before its cause.
    """
    furthest, is_stuck = (0, 0), False

    def on_log(_: LogType, message: str) -> None:
        nonlocal furthest, is_stuck
        if is_stuck:
            return
        if message.startswith("process version") and (position := _POSITION.search(message)):
            furthest = max(furthest, (int(position[1]), int(position[2])))
        is_stuck = message.startswith("resume version")

    # The log quotes single bytes, which the binding could not decode.
    Parser(TYPESCRIPT, logger=on_log).parse(re.sub(rb"[\x80-\xff]", b"_", parser_input))
    if not is_stuck:
        return _find_first_error(root).start_byte
    row, column = furthest
    return sum(len(line) + 1 for line in parser_input.split(b"\n")[:row]) + column


def _find_first_error(node: Node) -> Node:
    while child := next((it for it in node.children if it.has_error), None):
        node = child
    return node


def _find_unclosed_bracket(before: list[Token]) -> Token | None:
    opened: list[Token] = []
    for token in before:
        if opened and token.kind == _CLOSERS[opened[-1].kind]:
            opened.pop()
        elif token.kind in _CLOSERS:
            opened.append(token)
    return opened[-1] if opened else None
