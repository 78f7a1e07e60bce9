"""Finds where tree-sitter's grammar and the TypeScript compiler parse the same tokens differently."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tree_sitter import Node

from hermes_tasks.codemode.typescript.grammar import CASTS, Token, parse, tokens

_SUSPECT = re.compile(rb"<|\bas\b|\bsatisfies\b|\xe2\x80[\xa8\xa9]")
_LINE_SEPARATOR = re.compile(rb"\xe2\x80[\xa8\xa9]")
_WORD = re.compile(rb"[\w$\x80-\xff\"']")
_NEEDS_A_TYPE_PARSER = re.compile(
    rb"\[\]|[{<]|=>|\b(?:string|number|boolean|any|unknown|void|never|object|keyof|readonly)\b"
)

_NEVER_IN_TYPES = frozenset({"&&", "||", "??", "==", "===", "!=", "!==", "<=", "+", "*", "/", "%", ";"})
_BEFORE_A_TYPE = frozenset(b"| & - keyof typeof readonly unique new".split())
_BETWEEN_TYPES = frozenset(b"| & . =>".split())
_CONTINUATIONS = frozenset("([`")


class Correction(NamedTuple):
    """A replacement in the parser's input that makes the grammar agree with the compiler."""

    start: int
    end: int
    text: bytes = b""
    is_erased: bool = False
    """Whether the replacement applies to the program too, and not only to the parser's input."""


def find_corrections(code: bytes, root: Node) -> Iterator[Correction]:
    if _SUSPECT.search(code):
        found = tokens(root)
        closers = _match_brackets(found)
        yield from _fix_line_separators(code, found)
        yield from _fix_angle_brackets(code, found, closers, root.has_error)
        yield from _fix_casts(code, found, closers)


def _fix_line_separators(code: bytes, found: list[Token]) -> Iterator[Correction]:
    """Replace U+2028 and U+2029 between tokens with newlines, since they can end a statement."""
    if _LINE_SEPARATOR.search(code):
        for before, after in pairwise(found):
            for it in _LINE_SEPARATOR.finditer(code, before.end, after.start):
                yield Correction(it.start(), it.end(), b"\n")


def _match_brackets(found: list[Token]) -> dict[int, int]:
    """Map each opening bracket's index to its closing bracket's.

    `<` counts wherever it could be a bracket.
    """
    closers: dict[int, int] = {}
    brackets: list[tuple[int, list[int]]] = [(-1, [])]
    for index, token in enumerate(found):
        opener, angles = brackets[-1]
        if opener >= 0 and (token.kind in (")", "]", "}") or token.kind == found[opener].kind == "`"):
            closers[brackets.pop()[0]] = index
        elif token.kind in ("(", "[", "{", "${", "`"):
            brackets.append((index, []))
        elif token.kind in ("<", "<<"):
            angles += [index] * len(token.kind)
        elif token.kind in (">", ">>", ">>>"):
            closers.update(dict.fromkeys(angles[-len(token.kind) :], index))
            del angles[-len(token.kind) :]
        elif token.kind in _NEVER_IN_TYPES:
            angles.clear()
    return closers


def _fix_angle_brackets(
    code: bytes, found: list[Token], closers: dict[int, int], has_error: bool
) -> Iterator[Correction]:
    """Correct type arguments that were parsed as comparisons, and comparisons parsed as type arguments."""
    examined = 0
    for index, opener in enumerate(found):
        if opener.kind not in ("<", "<<") or not examined < closers.get(index, 0) < len(found) - 1:
            continue
        closer, following = found[closers[index] : closers[index] + 2]
        if has_error and _begins_call_signature(code, found, closers, index):
            yield Correction(opener.start, closer.end, is_erased=True)
        elif opener.parent.type == "type_arguments":
            if _is_comparison(code, opener, closer, following):
                yield Correction(opener.start, opener.end, b"^")
            elif following.kind == "`" and not _has_line_break(code, closer, following):
                yield Correction(opener.start, closer.end, is_erased=True)
        elif opener.parent.type in ("binary_expression", "ERROR") and (
            following.kind in ("(", "`") or (_has_line_break(code, closer, following) and not has_error)
        ):
            examined = closers[index]
            if _are_type_arguments(code, opener, closer):
                yield Correction(opener.start, closer.end, is_erased=True)


def _has_line_break(code: bytes, before: Token, after: Token) -> bool:
    return code.find(b"\n", before.end, after.start) >= 0


def _begins_call_signature(code: bytes, found: list[Token], closers: dict[int, int], index: int) -> bool:
    """Return whether this `<` starts a call signature, `<T>(x: T): T`, on a new line.

    The grammar joins such a signature to the member above, unless that member ends in a semicolon.
    """
    parameters = closers[index] + 1
    after = closers.get(parameters, len(found)) + 1
    return (
        index > 0
        and _has_line_break(code, found[index - 1], found[index])
        and found[parameters].kind == "("
        and after < len(found)
        and found[after].kind == ":"
    )


def _is_comparison(code: bytes, opener: Token, closer: Token, following: Token) -> bool:
    """Return whether what the grammar parsed as type arguments is the middle of `a < b, c > -1`."""
    if following.kind in ("+", "-", "[") and following.parent.type.endswith("_expression"):
        is_operator = following.parent.start_byte < following.start
        if following.kind == "[" and _has_line_break(code, closer, following):
            return False
        return is_operator and not _is_cast(following.parent.children[0])
    return following.parent.type == "arguments" and _looks_like_comparisons(code, opener, closer)


def _is_cast(node: Node) -> bool:
    while node.type == "binary_expression":
        node = node.children[-1]
    return node.type in CASTS


def _looks_like_comparisons(code: bytes, opener: Token, closer: Token) -> bool:
    """Judge `a < b, c > (d)` by its spacing.

    It is a call in TypeScript, and two comparisons in JavaScript.
    """
    return (
        code[opener.start - 1 : opener.end + 1] == b" < "
        and code[closer.start - 1 : closer.end + 1] in (b" > ", b" >\n")
        and not _NEEDS_A_TYPE_PARSER.search(code, opener.end, closer.start)
    )


def _are_type_arguments(code: bytes, opener: Token, closer: Token) -> bool:
    if _looks_like_comparisons(code, opener, closer):
        return False
    probe = parse(b"type _ = _< " + code[opener.start + 1 : closer.end])
    return not probe.has_error and probe.child_count == 1


def _fix_casts(code: bytes, found: list[Token], closers: dict[int, int]) -> Iterator[Correction]:
    """Correct the `as` and `satisfies` expressions whose type the grammar ends in the wrong place."""
    for index, token in enumerate(found):
        if token.kind not in ("as", "satisfies"):
            continue
        after = _find_type_end(code, found, closers, index + 1)
        last = found[after - 1]
        if last is token:
            continue
        if (
            after < len(found)
            and found[after].kind in _CONTINUATIONS
            and _has_line_break(code, last, found[after])
        ):
            # A bracket on a new line does not continue `x as T`, but it would continue a plain `x`.
            yield Correction(token.start, last.end, b";", is_erased=True)
        elif token.parent.type in CASTS and token.parent.end_byte < last.end:
            # The grammar reads `x as A.B.C` as `(x as A.B).C`.
            yield Correction(token.start, last.end, is_erased=True)


def _find_type_end(code: bytes, found: list[Token], closers: dict[int, int], index: int) -> int:
    """Return the index of the first token after the type that starts at `index`."""
    is_complete = False
    while index < len(found):
        token = found[index]
        text = code[token.start : token.end]
        if text in (_BETWEEN_TYPES if is_complete else _BEFORE_A_TYPE):
            is_complete = False
        elif is_complete and (text not in (b"[", b"<") or _has_line_break(code, found[index - 1], token)):
            break
        elif index in closers or _WORD.match(text):
            index, is_complete = closers.get(index, index), True
        else:
            break
        index += 1
    return index
