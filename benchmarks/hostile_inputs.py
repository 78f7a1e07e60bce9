"""Legal calls that are as costly for a worker as a model can make them. Each is bounded in itself."""

from collections.abc import Callable
from typing import NamedTuple

MEGA = 1_000_000
WIDE = "\N{GRINNING FACE}"
"""One such character makes Python keep a whole text at four bytes a character."""


class Input(NamedTuple):
    tool: str
    arguments: Callable[[], dict]
    setup: str = ""
    """A command that is run first in each session."""
    ends: tuple[str, ...] = ("ok",)
    """The statuses or error codes that are right for it."""


def write(path, content):
    return Input("write_file", lambda: {"path": path, "content": content()})


def python(code, **more):
    return Input("execute_code", lambda: {"code": code}, **more)


def javascript(code, **more):
    return Input("run_code", lambda: {"code": code}, **more)


def at_once(count, call, first=""):
    """A Python program that makes `count` calls side by side, and fails if any does."""
    return (
        f"from concurrent.futures import ThreadPoolExecutor\n{first}\n"
        f"for it in ThreadPoolExecutor({count}).map(lambda n: {call}, range({count})):\n"
        "    assert not it.get('error'), it['error']"
    )


def answer(tool, kind, padding=0):
    return Input("tool_call", lambda: {"name": tool, "arguments": {"kind": kind, "padding": [[]] * padding}})


def answer_to_program(tool, kind):
    return python(f"assert len(str(tool_call({tool!r}, {{'kind': {kind!r}}}))) > 10**7")


_REFUSED = ("invalid_arguments", "limit_exceeded")
_MAY_TIME_OUT = ("ok", "limit_exceeded")
"""In a crowd, a `run_code` program may need more than its minute."""
_KEY_LINES = "yes 'BEGIN PRIVATE KEY----- AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAB;' | head -c 900000"
_SOURCES = {"plugin": "large_answer", "mcp": "mcp__large__answer", "gateway": "gateway_answer"}
INPUTS = {
    "f-string": write("a.py", lambda: 'f"' + "{a}" * 90_000 + '"'),
    "toml": write("a.toml", lambda: "a." * 20_000 + "a=1"),
    "pipeline": Input(
        "terminal",
        lambda: {"command": "exit; " + "a|" * 500_000 + "a"},
        ends=("ok", "approval_denied", "blocked", "limit_exceeded", "tool_failed"),
    ),
    "empty-lists": Input("read_file", lambda: {"path": [[]] * 3_500_000}, ends=_REFUSED),
    "patch": Input(
        "patch",
        lambda: {"path": "a.txt", "old_string": "needle", "new_string": "thread"},
        setup="{ seq 2000000; echo needle; } > a.txt",
    ),
    "wide-write": write("a.txt", lambda: "a line of text\n" * MEGA + WIDE),
    "long-program": python(f"# {WIDE}" + "a" * MEGA),
    "read": Input("read_file", lambda: {"path": "a.txt", "limit": 2000}, setup=f"{_KEY_LINES} > a.txt"),
    "search": Input(
        "search_files", lambda: {"pattern": "KEY", "limit": 2000, "context": 3}, f"{_KEY_LINES} > a.txt"
    ),
    "output-zeros": Input("terminal", lambda: {"command": "head -c 5000000 /dev/zero"}),
    "output-keys": Input("terminal", lambda: {"command": _KEY_LINES}),
    "output-passwords": Input("terminal", lambda: {"command": "seq -f 'a://b:%gcX@d' 100000"}),
    "output-redraws": Input("terminal", lambda: {"command": "yes a | tr '\\n' '\\r' | head -c 900000"}),
    "output-wide": Input("terminal", lambda: {"command": f"yes 'a line of text {WIDE}' | head -c 2000000"}),
    "program-output": python(
        "import sys\nfor it in sys.stdout, sys.stderr:\n"
        "    it.writelines(f'a://b:{n}cX@d\\r' for n in range(50000))"
    ),
    "nested-large": python(at_once(3, "write_file(f'{n}.txt', text)", "text = 'a line\\n' * 2_000_000")),
    "nested-lists": python("assert read_file([[]] * 3_500_000)['error']"),
    "nested-many": python(at_once(50, "terminal('sleep 2; seq 100000')")),
    "nested-wide": python(at_once(50, f"terminal('sleep 2; yes a{WIDE} | head -c 500000')")),
    "nested-reads": python(
        at_once(50, "read_file('a.txt')"), setup=f"yes '{'a word ' * 200}{WIDE}' | head -n 70 > a.txt"
    ),
    "nested-passwords": python(at_once(10, "terminal(f\"seq -f 'a://b:%gcX{n}@d' 100000\")")),
    "js-returns-lists": javascript("return Array(340000).fill([])"),
    "js-logs": javascript("for (let n = 0; n < 100000; n++) console.log(n)"),
    "js-nested-large": javascript(
        "const content = 'a line '.repeat(1e6);"
        "await Promise.all([1, 2, 3].map((n) => api.write_file({path: `${n}.txt`, content})))",
        ends=_MAY_TIME_OUT,
    ),
    "js-nested-many": javascript(
        "const path = 'a'.repeat(60000);"
        "await Promise.allSettled(Array.from({length: 200}, () => api.read_file({path})))",
        ends=_MAY_TIME_OUT,
    ),
    **{
        f"{source}-{kind}": answer(tool, kind)
        for source, tool in _SOURCES.items()
        for kind in ("text", "lists", "rows", "secrets")
    },
    **{f"{source}-arguments": answer(tool, "nothing", 3_500_000) for source, tool in _SOURCES.items()},
    **{f"{source}-to-program": answer_to_program(tool, "text") for source, tool in _SOURCES.items()},
    "upload": Input("upload", dict),
    "download": Input("download", dict, setup="head -c 20000000 /dev/zero > large"),
}
