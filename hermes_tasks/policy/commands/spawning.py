"""Finds the calls in a Python program that start a command which is written out in full."""

import ast
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from hermes_tasks.policy.commands.command import MAX_VALUE_CHARS, UNKNOWN, expand_home

_BY_ARGUMENTS = re.compile(r"subprocess\.(run|call|check_call|check_output|Popen)")
_BY_SHELL = re.compile(r"os\.(system|popen)|subprocess\.get(status)?output|\w+\.create_subprocess_shell")
_BY_WORDS = re.compile(r"\w+\.create_subprocess_exec")
_HARMLESS_KEYWORDS = {
    *("args", "bufsize", "capture_output", "check", "close_fds", "cwd", "encoding", "env", "errors"),
    *("input", "shell", "start_new_session", "stderr", "stdin", "stdout", "text", "timeout"),
    "universal_newlines",
}
_MAX_STEPS = 200
_MAX_VALUES = 20
_MAX_CHARACTERS = 200_000
"""The limit for all the commands in one program, since many calls may each refer to the same long one."""


class Spawn(NamedTuple):
    """A command that a program starts."""

    words: list[str]
    cwd: str
    stdin: str | None
    """None if the command inherits the program's standard input."""


class SpawnFinder:
    """Evaluates the arguments of `subprocess.run` and similar calls, where they are constant.

    A name counts as constant if it is bound only once, by an assignment or by a loop over constants.
    """

    def __init__(self, nodes: Sequence[ast.AST], qualified_names: Callable[[ast.AST], Iterable[str]]) -> None:
        self._qualified_names = qualified_names
        self._values: dict[str, list[ast.expr]] = {}
        self._bindings = Counter(name for node in nodes for name in _bound_names(node))
        # Count each name's uses other than the harmless ones below, since they may mutate a list.
        self._other_uses = Counter(
            it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Load)
        )
        self._sets_variables = any(
            {"os.environ", "os.putenv"}.intersection(qualified_names(it)) for it in nodes
        )
        self._steps = self._characters = 0
        for node in nodes:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._values[name] = [value]
                case ast.For(target=ast.Name(id=name), iter=ast.List(elts=values) | ast.Tuple(elts=values)):
                    self._values[name] = values
                case ast.Call(args=[ast.Name(id=name), *_]) if self._is_call_to(
                    node, _BY_ARGUMENTS, "^print$"
                ):
                    self._other_uses[name] -= 1
                case (
                    ast.FormattedValue(value=ast.Name(id=name))
                    | ast.Call(func=ast.Attribute(attr="join"), args=[ast.Name(id=name)])
                ):
                    self._other_uses[name] -= 1

    def find(self, call: ast.Call) -> list[Spawn]:
        """Return each command that the call may start, or an empty list unless all of them are known."""
        if self._characters > _MAX_CHARACTERS or not self._is_call_to(
            call, _BY_ARGUMENTS, _BY_SHELL, _BY_WORDS
        ):
            return []
        self._steps = 0
        keywords = {it.arg: it.value for it in call.keywords}
        arguments = [*call.args, *filter(None, [keywords.get("args")])]
        if self._is_call_to(call, _BY_WORDS):
            arguments = [ast.List(arguments, ast.Load())]
        shell = keywords.get("shell", ast.Constant(self._is_call_to(call, _BY_SHELL)))
        stdin = self._text(keywords["input"]) if "input" in keywords else None
        if "stdin" in keywords and "subprocess.DEVNULL" in self._qualified_names(keywords["stdin"]):
            stdin = ""
        if (
            len(arguments) != 1
            or not _HARMLESS_KEYWORDS.issuperset(keywords)
            or not isinstance(shell, ast.Constant)
            or (stdin is None and keywords.keys() & {"input", "stdin"})
        ):
            return []
        cwd = self.path(keywords["cwd"]) if "cwd" in keywords else "."
        commands = [
            self._words(each, bool(shell.value))
            for it in self._alternatives(arguments[0])
            for each in self._expand_loop_variable(it)
        ]
        # Changes to the environment are not tracked, so a variable in the command is unknown.
        if ("env" in keywords or self._sets_variables) and "$" in str(commands):
            return []
        return [Spawn(it, cwd, stdin) for it in commands] if all(commands) else []

    def path(self, node: ast.expr) -> str:
        self._steps = 0
        return self._text(node) or UNKNOWN

    def _is_call_to(self, call: ast.Call, *patterns: re.Pattern[str] | str) -> bool:
        return any(re.fullmatch(it, name) for name in self._qualified_names(call.func) for it in patterns)

    def _alternatives(self, node: ast.expr) -> list[ast.expr]:
        """Return the expressions that a name may hold, or the node itself if they are not known."""
        if not isinstance(node, ast.Name) or self._bindings[node.id] != 1:
            return [node]
        values = self._values.get(node.id, [])
        if not 0 < len(values) <= _MAX_VALUES:
            return [node]
        is_shared = self._other_uses[node.id] and any(isinstance(it, ast.List | ast.Call) for it in values)
        return [node] if is_shared else values

    def _expand_loop_variable(self, node: ast.expr) -> list[ast.expr]:
        """Return a copy of a list of words for each value of the loop variable in it."""
        words = node.elts if isinstance(node, ast.List) and len(node.elts) <= _MAX_STEPS else []
        for index, word in enumerate(words):
            if (values := self._alternatives(word))[1:]:
                return [ast.List([*words[:index], it, *words[index + 1 :]], ast.Load()) for it in values]
        return [node]

    def _words(self, node: ast.expr, by_shell: bool) -> list[str]:
        words: list[str | None] = []
        match node:
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                words = [self._text(it) for it in elements]
            case ast.Call(func=ast.Attribute(value=text, attr="split"), args=[], keywords=[]):
                words = [*(self._text(text) or "").split()]
            case ast.Call(args=[text], keywords=[]) if self._is_call_to(node, r"shlex\.split"):
                with suppress(ValueError):
                    words = [*shlex.split(self._concatenation([text]) or "")]
            case _:
                # Assume a shell: the same string can only do less without one.
                words, by_shell = [self._text(node)], True
        known = [it for it in words if it is not None]
        if not known or known != words:
            return []
        return ["sh", "-c", *known] if by_shell else known

    def _text(self, node: ast.expr) -> str | None:
        """Return the string that `node` always evaluates to, or None if it is not constant."""
        if not isinstance(node, ast.Constant):
            self._steps += 1
        self._characters += 1
        if self._steps > _MAX_STEPS or self._characters > _MAX_CHARACTERS:
            return None
        match node:
            case ast.Constant(value=str() | bytes() | int() as constant) if _is_printable(constant):
                text = constant.decode(errors="replace") if isinstance(constant, bytes) else f"{constant}"
                self._characters += len(text)
                return text
            case ast.Name(id=name) if self._bindings[name] == len(self._values.get(name, [])) == 1:
                return self._text(self._values[name][0])
            case ast.JoinedStr(values=parts):
                return self._concatenation(parts)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._concatenation([left, right])
            case ast.FormattedValue(value=value, conversion=-1, format_spec=None):
                return self._text(value)
            case ast.Call(args=[only], keywords=[]) if self._is_call_to(node, r"str|pathlib\.Path"):
                return self._text(only)
            case ast.Call(func=ast.Attribute(attr="expanduser"), args=[only]):
                return (path := self._text(only)) and expand_home(path)
        return "python" if "sys.executable" in self._qualified_names(node) else None

    def _concatenation(self, parts: list[ast.expr]) -> str | None:
        texts = [text for it in parts if (text := self._text(it)) is not None]
        return (
            "".join(texts) if len(texts) == len(parts) and sum(map(len, texts)) <= MAX_VALUE_CHARS else None
        )


def _is_printable(constant: str | bytes | int) -> bool:
    """Return False for a huge integer, which Python refuses to convert to a string."""
    return not isinstance(constant, int) or constant.bit_length() <= 64


def _bound_names(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return [name]
        case ast.alias():
            return [node.asname or node.name]
        case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            return [name]
    return []
