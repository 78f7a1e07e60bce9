"""Reads the words of a bash script: quotes, expansions, substitutions and here-documents."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from hermes_tasks.policy.commands.command import TooDeepError
from hermes_tasks.policy.commands.syntax import Block, Parameter, Redirect, Substitution, Text, Word

_BLANKS = re.compile(r"(?:[ \t]++|\\\n)*+(?:#[^\n]*+)?")
_UNQUOTED = re.compile(r"""[^ \t\n|&;()<>\\'"`$]++""")
_IN_QUOTES = re.compile(r"""(?:[^\\"`$]|\\[^\\"`$\n])++""")
_IN_HEREDOC = re.compile(r"(?:[^\\`$]++|\\[^\\`$\n])++")
_IN_BRACKETS = re.compile(r"""[^\\'"`$()\[\]}]++""")
_SINGLE_QUOTED = re.compile(r"'([^']*+)('?)")
_ANSI_QUOTED = re.compile(r"(?s)\$'((?:[^\\']++|\\.)*+)('?)")
_BACKQUOTED = re.compile(r"(?s)`((?:[^\\`]++|\\.)*+)(`?)")
_VARIABLE = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]*+|[0-9@*#?$!-])")
_BRACED = re.compile(r"(\w++|[@*])(?:\[([@*]|\d++)\])?(:?[-=?+]|(?=\}))")
_LINE = re.compile(r"[^\n]*+")
_CONTINUED_LINE = re.compile(r"(?s)(?:[^\\\n]++|\\.?)*+")
_QUOTING = re.compile(r"""(?s)\$?'([^']*)'|\$?"([^"]*)"|\\(.)""")
_ESCAPE = re.compile(r"""\\(x[0-9a-fA-F]{2}|[0-3]?[0-7]{1,2}|u[0-9a-fA-F]{4}|[abfnrtv\\'"])""")
_OPENERS = {")": "(", "]": "["}


@dataclass
class ScanState:
    """The budgets and the error flag that all the scanners of one script share."""

    steps_left: int
    rereading_left: int
    """How many more characters may be scanned a second time, after backtracking or in a nested scanner."""
    checkpoint: Callable[[], None]
    has_error: bool = False


class Scanner(ABC):
    """The word-level half of the bash parser. `parsing._Parser` adds the statements.

    A syntax error is recorded and scanning continues, so that the commands after it are still found.
    """

    def __init__(self, source: str, state: ScanState) -> None:
        self.source = source
        self.position = 0
        self.state = state
        self._heredocs: list[tuple[Redirect, str]] = []
        self._not_arithmetic: set[int] = set()
        self._is_in_substitution = False

    @abstractmethod
    def block(self) -> Block:
        """Read statements up to a closing token, such as `)` or `fi`."""

    @abstractmethod
    def script(self) -> Block:
        """Read statements up to the end of the source."""

    def peek(self, length: int = 1) -> str:
        return self.source[self.position : self.position + length]

    def take(self, text: str) -> bool:
        """Consume `text` if it comes next, and return whether it did."""
        is_next = self.source.startswith(text, self.position)
        if is_next:
            self.position += len(text)
        return is_next

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.source, self.position):
            self.position = found.end()
        return found

    def require(self, condition: object) -> None:
        """Record a syntax error unless `condition` is true."""
        if not condition:
            self.state.has_error = True

    def step(self) -> None:
        """Count one step of work, and raise `TooDeepError` if a budget has run out."""
        self.state.steps_left -= 1
        if self.state.steps_left < 0 or self.state.rereading_left < 0:
            raise TooDeepError
        if not self.state.steps_left % 1024:
            self.state.checkpoint()

    def skip_blanks(self) -> None:
        self.match(_BLANKS)

    def skip_lines(self) -> None:
        """Skip blanks, comments and newlines, and read the here-documents that start after a newline."""
        self.skip_blanks()
        while self.take("\n"):
            heredocs, self._heredocs = self._heredocs, []
            for redirect, delimiter in heredocs:
                redirect.word = self._read_heredoc(delimiter, strips_tabs=redirect.operator == "<<-")
            self.skip_blanks()

    def expect_heredoc(self, redirect: Redirect, delimiter: str) -> None:
        """Note that a here-document starts on the next line. `delimiter` still has its quotes."""
        redirect.word = []
        self._heredocs.append((redirect, delimiter.replace("\\\n", "")))

    def word(self) -> Word:
        """Read one word. The result is empty if no word starts here."""
        parts: Word = []
        while True:
            self.step()
            if plain := self.match(_UNQUOTED):
                parts.append(Text(plain[0], False))
                if plain[0][-1] in "?*+@!=" and self.take("("):  # an extended glob, or `eval a=(b)`
                    parts += [Text("(", False), *self.bracketed(")"), Text(")", False)]
            elif (sign := self.peek(2)) in ("<(", ">("):
                self.position += 2
                parts.append(Substitution(sign[0], self._substitution_body(), True))
            elif sign and sign[0] in "\\'\"`$":
                parts += self._special(is_quoted=False)
            else:
                return parts

    def bracketed(self, closer: str, *, is_quoted: bool = False) -> Word:
        """Read up to and including the `closer` that matches the bracket which has just been read."""
        parts: Word = []
        depth = 1
        while character := self.peek():
            self.step()
            if plain := self.match(_IN_BRACKETS):
                parts.append(Text(plain[0], is_quoted))
                if closer == "}" and not is_quoted and plain[0][-1] in "<>" and self.take("("):
                    parts.append(Substitution(plain[0][-1], self._substitution_body(), True))
            elif character == "'" and is_quoted:  # these quotes pair up, but their content is expanded
                quote = Text("'", True)
                parts += [quote, *self.nested_scanner(self._quoted(_SINGLE_QUOTED)).expansions(), quote]
            elif character in "\\'\"`$":
                parts += self._special(is_quoted=is_quoted and self.peek(2) != "$'")
            else:
                self.position += 1
                depth += (character == _OPENERS.get(closer)) - (character == closer)
                if not depth:
                    return parts
                parts.append(Text(character, is_quoted))
        self.require(False)
        return parts

    def arithmetic(self) -> Word | None:
        """Read `((...))`. Backtrack and return None if it is two nested subshells, as in `((a); b)`."""
        start, had_error, heredocs = self.position, self.state.has_error, self._heredocs[:]
        if start in self._not_arithmetic or not self.take("(("):
            return None
        parts = self.bracketed(")", is_quoted=True)
        if self.take(")"):
            return [Parameter("", True, argument=parts)]
        self._not_arithmetic.add(start)
        self.state.rereading_left -= self.position - start + len(heredocs)
        self.position, self.state.has_error, self._heredocs = start, had_error, heredocs
        return None

    def expansions(self, closer: str = "") -> Word:
        """Read text in which only `$`, backquotes and backslashes are special."""
        parts: Word = [Text("", True)]
        while character := self.peek():
            self.step()
            if plain := self.match(_IN_QUOTES if closer else _IN_HEREDOC):
                parts.append(Text(plain[0], True))
            elif character == closer:
                break
            else:
                parts += self._special(is_quoted=True)
        self.require(self.take(closer))
        return parts

    def nested_scanner(self, source: str) -> Self:
        self.state.rereading_left -= len(source)
        return type(self)(source, self.state)

    def _special(self, *, is_quoted: bool) -> Word:
        """Read the construct that starts with a backslash, a quote, a backquote or a dollar sign."""
        match self.peek():
            case "\\":
                escaped = self.peek(2)
                self.position += len(escaped)
                return [] if escaped == "\\\n" else [Text(escaped[-1], True)]
            case "'":
                return [Text(self._quoted(_SINGLE_QUOTED), True)]
            case '"':
                self.position += 1
                return self.expansions('"')
            case "`":
                escapes = r'\\([$`\\"])' if is_quoted else r"\\([$`\\])"
                body = self.nested_scanner(re.sub(escapes, r"\1", self._quoted(_BACKQUOTED))).script()
                return [Substitution("$", body, is_quoted)]
        return self._dollar(is_quoted=is_quoted)

    def _dollar(self, *, is_quoted: bool) -> Word:
        if variable := self.match(_VARIABLE):
            return [Parameter(variable[1], is_quoted)]
        if not is_quoted and self.peek(2) == "$'":
            return [Text(unescape(self._quoted(_ANSI_QUOTED)), True)]
        self.position += 1
        if self.peek(2) == "((" and (parts := self.arithmetic()):
            return parts
        if self.take("("):
            return [Substitution("$", self._substitution_body(), is_quoted)]
        if self.take("["):
            return [Parameter("", True, argument=self.bracketed("]", is_quoted=True))]
        if self.take("{"):
            name, index, operator = head.groups("") if (head := self.match(_BRACED)) else ("", "", "")
            return [Parameter(name, is_quoted, index, operator, self.bracketed("}", is_quoted=is_quoted))]
        return [] if not is_quoted and self.peek() == '"' else [Text("$", True)]

    def _quoted(self, pattern: re.Pattern[str]) -> str:
        found = self.match(pattern)
        assert found
        self.require(found[2])
        return found[1]

    def _substitution_body(self) -> Block:
        outer = self._heredocs, self._is_in_substitution
        self._heredocs, self._is_in_substitution = [], True
        body = self.block()
        self.require(self.take(")"))
        outer[0].extend(self._heredocs)
        self._heredocs, self._is_in_substitution = outer
        return body

    def _read_heredoc(self, written: str, *, strips_tabs: bool) -> Word:
        delimiter = _QUOTING.sub(lambda it: "".join(it.groups("")), written)
        is_quoted, lines = delimiter != written, []
        while self.position < len(self.source) and (
            found := self.match(_LINE if is_quoted else _CONTINUED_LINE)
        ):
            line = found[0] if is_quoted else found[0].replace("\\\n", "")
            line = line.lstrip("\t") if strips_tabs else line
            if self._is_in_substitution and line.startswith(delimiter) and ")" in line[len(delimiter) :]:
                self.position -= len(line) - len(delimiter)  # `EOF)` also ends the substitution
                break
            self.take("\n")
            if line == delimiter:
                break
            lines.append(line)
        body = "\n".join([*lines, ""])
        return [Text(body, True)] if is_quoted else self.nested_scanner(body).expansions()


def unescape(text: str) -> str:
    r"""Replace escapes such as `\n` and `\x41`."""
    return _ESCAPE.sub(lambda it: codecs.decode(it[0], "unicode_escape"), text)
