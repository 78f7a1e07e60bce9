"""Parses a bash script in linear time.

The grammar is written out here because a guard has to split text exactly as bash does. tree-sitter-bash
rejects valid scripts and, with no error, takes some commands for arguments, such as `\\rm` on a second line.
"""

import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from hermes_tasks.policy.commands.command import MAX_CODE_CHARS
from hermes_tasks.policy.commands.scanning import Scanner, ScanState
from hermes_tasks.policy.commands.syntax import (
    DECLARATIONS,
    Assignment,
    Block,
    Chain,
    Expression,
    Function,
    Loop,
    Parameter,
    Pipeline,
    Redirect,
    Redirected,
    Simple,
    Statement,
    Text,
    Word,
)

_MAX_STEPS = 200_000
"""The limit on parser steps for text over `MAX_CODE_CHARS`. Plain data takes few steps."""
_MAX_REREAD_FACTOR = 4
_END = r"(?=(?:\\\n)*+(?:[ \t\n|&;()<>]|\Z))"
_OPENING = rf"(?:(?:if|while|until|for|select|case|function|\{{|\[\[){_END}|\()"
_OPENER = re.compile(_OPENING)
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;&?|;&")
_KEYWORD = re.compile(rf"(?:[a-z]{{2,5}}|[{{}}]|\]\]){_END}")
# Before a simple command, `time` and `coproc` are parsed as programs: `programs.yaml` lists them as wrappers.
_PREFIX = re.compile(
    rf"!{_END}|time(?:[ \t]++-p)?{_END}[ \t]*+(?={_OPENING}|!{_END}|\w++=\()"
    rf"|coproc{_END}[ \t]*+(?:(?!{_OPENING})\w++[ \t]++)?(?={_OPENING})"
)
_AND_OR = re.compile(r"&&|\|\|")
_PIPE = re.compile(r"\|(?!\|)&?")
_SEPARATOR = re.compile(r";(?![;&])|&")
_CASE_END = re.compile(r";;&?|;&")
_REDIRECT = re.compile(r"(\d++|\{\w++\}|)(<<<|<<-?|<[>&]|>[>&|]|[<>](?!\())|()(&>>?)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(\[(?:[^\[\]\n]|\[[^\[\]\n]{0,200}+\]){0,200}+\])?(\+?=)")
_PARENTHESES = re.compile(r"\([ \t]*+\)")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()]|[<>](?!\()")
_DECLARATIONS = [[Text(it, False)] for it in DECLARATIONS]


class ParsedScript(NamedTuple):
    body: Block
    has_error: bool


def parse(source: str, checkpoint: Callable[[], None] = lambda: None) -> ParsedScript:
    """Parse a script. `checkpoint` is called regularly, and may raise to abort."""
    steps = _MAX_STEPS if len(source) > MAX_CODE_CHARS else sys.maxsize
    state = ScanState(steps, _MAX_REREAD_FACTOR * len(source) + 50_000, checkpoint)
    return ParsedScript(_Parser(source, state).script(), state.has_error)


class _Parser(Scanner):
    """A recursive descent parser for statements. `Scanner` reads the words."""

    def script(self) -> Block:
        body = self.block()
        while self.match(_CLOSER):
            self.require(False)
            body.statements += self.block().statements
        return body

    def block(self) -> Block:
        statements: list[Statement] = []
        self.skip_lines()
        while not self._is_at_end():
            start, statement = self.position, self._chain()
            separator = self.match(_SEPARATOR)
            is_background = separator and separator[0] == "&"
            statements.append(Block([statement], "background") if is_background else statement)
            self.require(separator or self.peek() == "\n" or self._is_at_end())
            if self.position == start:  # skip a character that starts no statement
                self.position += 1
            self.skip_lines()
        return Block(statements)

    def _is_at_end(self) -> bool:
        return self.position >= len(self.source) or bool(_CLOSER.match(self.source, self.position))

    def _keyword(self, keyword: str) -> bool:
        found = _KEYWORD.match(self.source, self.position)
        return bool(found and found[0] == keyword and self.take(keyword))

    def _block_until(self, keyword: str) -> Block:
        body = self.block()
        self.require(self._keyword(keyword) and body.statements)
        return body

    def _required_word(self) -> Word:
        self.skip_blanks()
        self.require(word := self.word())
        return word

    def _chain(self) -> Statement:
        members = [("", self._pipeline())]
        while operator := self.match(_AND_OR):
            self.skip_lines()
            members.append((operator[0], self._pipeline()))
        return Chain(members) if members[1:] else members[0][1]

    def _pipeline(self) -> Statement:
        while self.match(_PREFIX):
            self.skip_blanks()
            if self.peek() in ("", "\n", ";"):
                return Block([])
        stages = [self._command()]
        while self.match(_PIPE):
            self.skip_lines()
            if self.peek(6) == "coproc":  # `time` and `!` are ordinary words here
                self.match(_PREFIX)
            stages.append(self._command())
        return Pipeline(stages) if stages[1:] else stages[0]

    def _command(self) -> Statement:
        self.step()
        if self.peek(2) == "((" and (arithmetic := self.arithmetic()):
            body: Statement = Expression([arithmetic])
        elif opener := self.match(_OPENER):
            body = self._compound(opener[0])
        else:
            return self._simple()
        redirects = []
        self.skip_blanks()
        while redirect := self._redirect():
            redirects.append(redirect)
            self.skip_blanks()
        return Redirected(body, redirects) if redirects else body

    def _compound(self, opener: str) -> Statement:
        start = self.position
        match opener:
            case "(":
                statements = self.block().statements
                self.require(self.take(")") and statements)
                return Block(statements, "subshell")
            case "{":
                return self._block_until("}")
            case "[[":
                return self._test()
            case "if":
                return self._if()
            case "case":
                return self._case()
            case "for" | "select":
                return self._for()
            case "function":
                name = self._required_word()
                self.skip_blanks()
                self.match(_PARENTHESES)
                return self._function(name)
        return Loop(Block([self._block_until("do"), self._block_until("done")]), self.position - start)

    def _if(self) -> Statement:
        statements: list[Statement] = [self._block_until("then"), Block([self.block()], "optional")]
        while self._keyword("elif"):
            statements.append(Block([self._block_until("then"), self.block()], "optional"))
        if self._keyword("else"):
            statements.append(Block([self.block()], "optional"))
        self.require(self._keyword("fi"))
        return Block(statements)

    def _case(self) -> Statement:
        words = [self._required_word()]
        statements: list[Statement] = [Expression(words)]
        self.skip_lines()
        self.require(self._keyword("in"))
        self.skip_lines()
        while not self._keyword("esac"):
            self.take("(")
            while True:
                words.append(self._required_word())
                self.skip_blanks()
                if not self.take("|"):
                    break
            self.require(self.take(")"))
            statements.append(Block([self.block()], "optional"))
            if not self.match(_CASE_END):
                self.require(self._keyword("esac"))
                break
            self.skip_lines()
        return Block(statements)

    def _for(self) -> Statement:
        self.skip_blanks()
        if arithmetic := self.arithmetic():
            variable, words = "", [arithmetic]
        else:
            variable, words = _literal(self._required_word()), [[Parameter("@", True)]]
            self.skip_lines()
            if self._keyword("in"):
                words = self._words(self.skip_blanks)
        self.skip_blanks()
        self.take(";")
        self.skip_lines()
        start, is_braced = self.position, self._keyword("{")
        self.require(is_braced or self._keyword("do"))
        return Loop(self._block_until("}" if is_braced else "done"), self.position - start, variable, words)

    def _words(self, skip: Callable[[], None]) -> list[Word]:
        words = []
        skip()
        while word := self.word():
            words.append(word)
            skip()
        return words

    def _test(self) -> Statement:
        words: list[Word] = []
        self.skip_lines()
        while not self._keyword("]]"):
            if words[-1:] == [[Text("=~", False)]]:
                words.append(self._regular_expression())
            elif word := self.word():
                words.append(word)
            elif not self.match(_TEST_OPERATOR):
                self.require(False)
                break
            self.skip_lines()
        return Expression(words)

    def _regular_expression(self) -> Word:
        parts = self.word()
        while (character := self.peek()) in ("(", "|"):
            self.position += 1
            if character == "(":
                parts += self.bracketed(")")
            parts += self.word()
        return parts

    def _function(self, name: Word) -> Statement:
        self.skip_lines()
        start = self.position
        self.require(_OPENER.match(self.source, start))
        return Function(_literal(name), self._command(), self.source[start : self.position])

    def _simple(self) -> Statement:
        command, start, end, is_in_one_piece = Simple(), self.position, self.position, True
        if self._is_at_end():
            self.require(False)
            return command
        while True:
            takes_assignments = not command.words or command.words[0] in _DECLARATIONS
            if redirect := self._redirect():
                command.redirects.append(redirect)
                self.skip_blanks()
                continue
            if takes_assignments and (assignment := self._assignment()):
                command.assignments.append(assignment)
            elif word := self.word():
                command.words.append(word)
            else:
                break
            end, is_in_one_piece = self.position, not command.redirects
            self.skip_blanks()
        if len(command.words) == 1 and not command.assignments and self.match(_PARENTHESES):
            return self._function(command.words[0])
        self.require(self.position > start)
        command.source = self.source[start:end] if is_in_one_piece else ""
        return command

    def _assignment(self) -> Assignment | None:
        if not (found := self.match(_ASSIGNMENT)):
            return None
        name, index, operator = found.groups()
        if index:
            return Assignment(name, "[]=", [self.nested_scanner(index).expansions(), self.word()])
        is_array = self.take("(")
        words = self._words(self.skip_lines) if is_array else [self.word()]
        self.require(not is_array or self.take(")"))
        return Assignment(name, "=" if operator == "=" else "+=", words, is_array)

    def _redirect(self) -> Redirect | None:
        if not (found := self.match(_REDIRECT)):
            return None
        self.skip_blanks()
        start = self.position
        redirect = Redirect(found[1] or "", found[2] or found[4], self._required_word())
        if redirect.operator in ("<<", "<<-"):
            self.expect_heredoc(redirect, self.source[start : self.position])
        return redirect


def _literal(word: Word) -> str:
    return "".join(it.text for it in word if isinstance(it, Text))
