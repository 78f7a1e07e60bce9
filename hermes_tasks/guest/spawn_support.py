"""Provides `hermes_tools` to the new interpreters that multiprocessing's `spawn` and `forkserver` start.

Such a child inherits only its parent's environment variables and `sys.path`. The guest's folder is therefore
added to that path, and holds a `hermes_tools.py` that consists of this module and the sources that it needs.
That is why this module must not import any other module of the guest.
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
"""This variable holds the tool socket's key, a colon, and the path of the program's script."""
TOOL_SOCKET_SUFFIX = ".socket"
_MAIN = "_hermes_program"
_PACKAGE = "_hermes_guest"
_REQUIRED_MODULES = ("guest.descriptors", "protocol.frames", "guest.hermes_tools")


def compile_program(code: str) -> CodeType:
    """Compile a program, and register its source so that tracebacks can show its lines."""
    import linecache

    linecache.cache[FILENAME] = (len(code), None, io.StringIO(code, newline=None).readlines(), FILENAME)
    return compile(code, FILENAME, "exec", dont_inherit=True)


def call_with_short_path(path: str, use: Callable[[str], object]) -> None:
    """Call `use` with a short equivalent of `path`. A socket's path must fit in about 100 bytes."""
    folder, name = os.path.split(path)
    fd = os.open(folder, os.O_RDONLY)
    try:
        use(f"/proc/self/fd/{fd}/{name}" if sys.platform == "linux" else path)
    finally:
        os.close(fd)


def write_modules(home: str, sources: dict[str, str]) -> None:
    """Write the modules that a spawned child imports into the guest's folder, unless they are there."""
    if os.path.exists(f"{home}/hermes_tools.py"):
        return
    needed = {name: sources[name] for name in _REQUIRED_MODULES}
    files = {
        "__pycache__": "",  # a file of this name keeps Python from creating the cache folder
        f"{_MAIN}.py": "__import__('hermes_tools')._run_main(globals())\n",
        "hermes_tools.py": f"{sources['guest.spawn_support']}\n_become_hermes_tools({needed!r})\n",
    }
    with suppress(OSError):
        for name, text in files.items():
            with open(f"{home}/new", "w", encoding="utf-8") as file:
                file.write(text)
            os.replace(f"{home}/new", f"{home}/{name}")


def prepare_parent(main: ModuleType, code: str, script: str) -> None:
    """Set up the program's own process so that its spawned children can find their tools."""
    sys.path.append(os.path.dirname(script))
    # With this spec, a child runs the program through `_run_main`, and has the tools without importing them.
    # Other programs keep the `__spec__` of a script, None, because libraries such as Flask choose their
    # folders by it.
    if "multiprocessing" in code or "ProcessPool" in code:
        main.__spec__ = ModuleSpec(_MAIN, None, origin=script)


def _become_hermes_tools(sources: dict[str, str]) -> None:
    """In a spawned child, load the real `hermes_tools`, connect it, and put it in this module's place."""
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
