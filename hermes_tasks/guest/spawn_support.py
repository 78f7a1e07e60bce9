"""Gives a program's tools to the fresh interpreters that multiprocessing's `spawn` and `forkserver` start.

Such a child has only its parent's variables and `sys.path`. So the guest's folder is on that path, and holds
this module as `hermes_tools.py`, together with the sources that it needs. It imports none of the guest's.
"""

from __future__ import annotations

import io
import os
import socket
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

FILENAME = "<program>"
PROGRAM_VARIABLE = "HERMES_TOOLS_PROGRAM"
"""Holds the key to the program's socket, a colon, and the path of its script."""
TOOL_SOCKET_SUFFIX = ".socket"
_MAIN = "_hermes_program"
_PACKAGE = "_hermes_guest"
_REQUIRED_MODULES = ("guest.descriptors", "protocol.frames", "guest.hermes_tools")


def compile_program(code: str) -> CodeType:
    """Compiles it so that a traceback can show its lines."""
    import linecache

    linecache.cache[FILENAME] = (len(code), None, io.StringIO(code, newline=None).readlines(), FILENAME)
    return compile(code, FILENAME, "exec", dont_inherit=True)


def call_with_short_path(path: str, use: Callable[[str], object]) -> None:
    """A socket's path must fit in about a hundred bytes, so on Linux it goes through a descriptor."""
    folder, name = os.path.split(path)
    fd = os.open(folder, os.O_RDONLY)
    try:
        use(f"/proc/self/fd/{fd}/{name}" if sys.platform == "linux" else path)
    finally:
        os.close(fd)


def write_modules(home: str, sources: dict[str, str]) -> None:
    if os.path.exists(f"{home}/hermes_tools.py"):
        return
    needed = {name: sources[name] for name in _REQUIRED_MODULES}
    files = {
        "__pycache__": "",  # as a file it keeps Python from making a folder, which the guest would not remove
        f"{_MAIN}.py": "__import__('hermes_tools')._run_main(globals())\n",
        "hermes_tools.py": f"{sources['guest.spawn_support']}\n_become_hermes_tools({needed!r})\n",
    }
    with suppress(OSError):
        for name, text in files.items():
            with open(f"{home}/new", "w", encoding="utf-8") as file:
                file.write(text)
            os.replace(f"{home}/new", f"{home}/{name}")


def prepare_parent(main: ModuleType, code: str, script: str) -> None:
    sys.path.append(os.path.dirname(script))
    # A child then runs the program through `_run_main`, and has the tools without importing them. Other
    # programs keep a script's `__spec__` of None, by which libraries such as Flask choose their folders.
    if "multiprocessing" in code or "ProcessPool" in code:
        main.__spec__ = ModuleSpec(_MAIN, None, origin=script)


def _become_hermes_tools(sources: dict[str, str]) -> None:
    for name in (_PACKAGE, f"{_PACKAGE}.guest", f"{_PACKAGE}.protocol"):
        sys.modules[name] = ModuleType(name)
    for name, source in sources.items():
        module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
        module.__package__, _, leaf = module.__name__.rpartition(".")
        setattr(sys.modules[module.__package__], leaf, module)
        exec(compile(source, f"<guest {leaf}>", "exec", dont_inherit=True), module.__dict__)
    tools: Any = sys.modules[f"{_PACKAGE}.guest.hermes_tools"]
    key, _, script = os.environ[PROGRAM_VARIABLE].partition(":")
    tool_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    call_with_short_path(script + TOOL_SOCKET_SUFFIX, tool_socket.connect)
    tools.connect(tool_socket.detach(), key.encode())

    def run_main(namespace: dict[str, Any]) -> None:
        namespace.update({name: getattr(tools, name) for name in tools.__all__}, __file__=script)
        with open(script, encoding="utf-8") as file:
            code = file.read()
        exec(compile_program(code), namespace)

    tools._run_main = run_main
    sys.modules["hermes_tools"] = tools
