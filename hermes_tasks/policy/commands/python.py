"""Analyses Python code for the commands that it starts, the files it writes and the code it evaluates."""

import ast
import posixpath
import re
import shlex
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from hermes_tasks.common.python_syntax import parse_python
from hermes_tasks.policy.commands.command import DOWNLOADED, UNKNOWN
from hermes_tasks.policy.commands.spawning import Spawn, SpawnFinder

# Most programs contain none of these words, and need not be parsed.
_KEYWORDS = re.compile(
    r"subprocess|rmtree|pexpect|\bpty\b|system|exec|eval|spawn|fork|removedirs|killpg|open|write_(text|bytes)"
)
_FETCHERS = re.compile(r".*\b(urlopen|urlretrieve|web_extract)|(requests|httpx|urllib3|aiohttp)\.\w+")
_EVALUATORS = ("exec", "eval", "builtins.exec", "builtins.eval")
_MAX_DIRECTORIES = 4
_MAX_SHORT_CODE_CHARS = 50_000
UNKNOWN_NAME = "_unknown_"
"""Replaces unknown text that the shell put into the code. It is valid both inside and outside a string."""
_WRITERS = ("write_text", "write_bytes")


class PythonAnalysis(NamedTuple):
    """What `analyze` found in a Python program."""

    names: list[str]
    """The qualified names that the code uses, with import aliases resolved. Calls in `spawns` are left out.
    """
    calls: list[tuple[str, str]]
    """Each other call with a constant first argument: the function's name, and the argument as text."""
    written: list[str]
    """The paths that the code writes to."""
    evaluated: list[str]
    """What the code passes to `exec` or `eval`: the source, or a marker if that is not known."""
    spawns: list[Spawn]
    """The commands that the code starts and that are written out in full."""


def analyze(code: str, before_parsing: Callable[[str], None]) -> PythonAnalysis:
    if not _KEYWORDS.search(code):
        return PythonAnalysis([], [], [], [], [])
    before_parsing(code)
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        try:
            return _Analyzer(parse_python(code)).analyze()
        except MemoryError:
            # The parser also raises this for deep nesting, and short code can only be that case. Long code
            # may be valid, and may hide something that is blocked.
            if len(code) > _MAX_SHORT_CODE_CHARS:
                raise
    # The code does not parse here, but it may be valid in the environment's newer Python, or be lines typed
    # at a prompt with a typo in one. Fall back to finding names with regular expressions.
    imported = re.findall(r"(?m)^ *from (\w{1,99}) import ([\w, ]+)", code)
    names = [f"{module}.{name}" for module, listed in imported for name in re.findall(r"\w+", listed)]
    origins = {alias: module for module, alias in re.findall(r"\b(\w{1,99}) as (\w+)", code)}
    names += [f"{origins.get(owner, owner)}.{it}" for owner, it in re.findall(r"\b(\w++)\.(?=(\w+))", code)]
    return PythonAnalysis(names, [], [], [], [])


class _Analyzer:
    """Analyses the syntax tree of one program."""

    def __init__(self, tree: ast.AST) -> None:
        self._nodes = list(ast.walk(tree))
        self._origins: dict[str, str] = {}
        self._starred: list[str | None] = []
        for node in self._nodes:
            if isinstance(node, ast.Import):
                self._origins |= {it.asname: it.name for it in node.names if it.asname}
            elif isinstance(node, ast.ImportFrom):
                self._origins |= {it.asname or it.name: f"{node.module}.{it.name}" for it in node.names}
                self._starred += [node.module for it in node.names if it.name == "*"]

    def analyze(self) -> PythonAnalysis:
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        calls.sort(key=lambda it: (it.lineno, it.col_offset))
        names = [name for node in self._nodes for name in self._qualified_names(node)]
        evaluated = [
            it.args[0] for it in calls if it.args and set(self._qualified_names(it.func)) & {*_EVALUATORS}
        ]
        fetches = any(map(_FETCHERS.fullmatch, set(names)))
        known = SpawnFinder(self._nodes, self._qualified_names)
        written = [_constant_text(it) or known.path(it) for it in map(_get_written_path, calls) if it]
        # Downloaded files and evaluated code can change what any command does, so then no command counts as
        # known.
        saves = fetches and (written or any(it.endswith("urlretrieve") for it in names))
        spawns = {} if saves or evaluated else self._spawns(calls, known)
        annotations = {getattr(it, key, None) for it in self._nodes for key in ("annotation", "returns")}
        used = [it for it in self._nodes if it not in spawns and it not in annotations]
        return PythonAnalysis(
            [name for node in used for name in self._qualified_names(node)],
            [
                (name, text)
                for call in calls
                if call.func not in spawns and call.args and (text := _constant_text(call.args[0]))
                for name in self._qualified_names(call.func)
            ],
            [it for it in written if it != UNKNOWN],
            [_constant_text(it) or (DOWNLOADED if fetches else UNKNOWN) for it in evaluated],
            [it for found in spawns.values() for it in found],
        )

    def _spawns(self, calls: list[ast.Call], spawns: SpawnFinder) -> dict[ast.AST, list[Spawn]]:
        """Map the function node of each call whose command is known to the commands that it may start."""
        moves = [it for it in calls if any(name.endswith("chdir") for name in self._qualified_names(it.func))]
        targets = list(dict.fromkeys(spawns.path(it.args[0]) if it.args else UNKNOWN for it in moves))
        if len(targets) >= _MAX_DIRECTORIES:
            return {}
        directories = dict.fromkeys([".", *targets, *accumulate(targets, posixpath.join)])
        return {
            call.func: [
                it._replace(cwd=posixpath.join(start, it.cwd)) for it in found for start in directories
            ]
            for call in calls
            if (found := spawns.find(call))
            and UNKNOWN_NAME not in str([(it.words, it.stdin) for it in found])
        }

    def _qualified_names(self, node: ast.AST) -> Iterator[str]:
        """Yield the dotted names that a node may refer to, such as `os.system`."""
        match node:
            case ast.Name(id=name):
                yield self._origins.get(name, name)
                yield from (f"{module}.{name}" for module in self._starred[:20])
            case (
                ast.Attribute(value=ast.Name(id=owner), attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr"), args=[ast.Name(id=owner), ast.Constant(value=str(name)), *_]
                )
            ):
                yield f"{self._origins.get(owner, owner)}.{name}"
            # As in `asyncio.subprocess.create_subprocess_shell`.
            case ast.Attribute(value=ast.Attribute(attr=owner), attr=name):
                yield f"{owner}.{name}"
            # As in `__import__("os").system`.
            case ast.Attribute(value=ast.Call(args=[ast.Constant(value=str(owner)), *_]), attr=name):
                yield f"{owner}.{name}"


def _constant_text(node: ast.AST) -> str:
    """Return a constant expression as text, or "" if it is not constant. A list becomes shell words."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.List(elts=words) | ast.Tuple(elts=words):
            return " ".join(shlex.quote(text) if (text := _constant_text(it)) else '"$_"' for it in words)
        case ast.Attribute(value=ast.Name(id="sys"), attr="executable"):
            return "python"
        case ast.Call(func=ast.Name(id="compile"), args=[source, *_]):
            return _constant_text(source)
        # As in `os.path.expanduser("~/a")` and `Path("/a")`.
        case ast.Call(func=ast.Attribute(attr="expanduser" | "Path") | ast.Name(id="Path"), args=[only]):
            return _constant_text(only)
    return ""


def _get_written_path(call: ast.Call) -> ast.expr | None:
    match call.func:
        case ast.Name(id="open") if call.args:
            modes = [*call.args[1:2], *(it.value for it in call.keywords if it.arg == "mode")]
            return call.args[0] if any(set(_constant_text(it)) & set("wax+") for it in modes) else None
        case ast.Attribute(value=path, attr="open") if call.args:
            return path if re.fullmatch(r"[wax][bt+]*|r[bt]?\+b?", _constant_text(call.args[0])) else None
        case ast.Attribute(value=path, attr=method) if method in _WRITERS:
            return path
    return None
