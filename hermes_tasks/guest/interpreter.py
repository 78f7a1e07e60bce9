"""The warm interpreter: a subreaper that runs in the session's Python, and forks for each program."""

from __future__ import annotations

import atexit
import builtins
import gc
import io
import json
import os
import signal
import site
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib import invalidate_caches
from types import ModuleType, TracebackType

from . import hermes_tools, spawn_support
from .spawn_support import FILENAME
from .subreaper import Subreaper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(bundle: dict[str, Any]) -> None:
    """Serve as a subreaper. Everything after `serve_preforked` runs in a program's process."""
    devnull = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 2):
        os.dup2(devnull, fd)
    os.close(devnull)
    subreaper = Subreaper(socket.socket(fileno=3))
    subreaper.report(watched=_stat_startup_files())
    preloaded: dict[str, list[str]] = {}
    for name in sys.modules:
        if (package := name.partition(".")[0]) not in bundle["startup_modules"]:
            preloaded.setdefault(package, []).append(name)
    invalidate_caches()
    sys.path_importer_cache.clear()
    gc.freeze()  # so that a child's garbage collector does not touch, and thus copy, the loaded objects
    job = subreaper.serve_preforked(_prewarm)
    _reset_interpreter(job, preloaded)
    modules = {*sys.modules, "hermes_tools"}
    _run(job)
    # A module that the program imported may need a normal shutdown, possibly for its C code.
    if sys.modules.keys() <= modules and not atexit._ncallbacks() and threading.active_count() == 1:
        with suppress(Exception):  # the program may have closed or replaced its streams
            _try_fast_exit()


def _stat_startup_files() -> dict[str, int | None]:
    """Return the ctime of each path that was read at start-up. Installing a package changes one of them."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    stamps: dict[str, int | None] = dict.fromkeys([sys.executable, *folders])
    for folder in filter(os.path.isdir, folders):
        stamps.update(
            (os.path.join(folder, name), None) for name in os.listdir(folder) if name.endswith(".pth")
        )
    for path in stamps:
        with suppress(OSError):
            stamps[path] = os.stat(path).st_ctime_ns
    return stamps


def _prewarm() -> None:
    """Exercise the code that starts a program, before the program arrives.

    A forked child copies each page when it first writes to it, and that is most of a short program's run
    time.
    """
    with open(os.devnull, "rb") as file:
        json.loads(file.read() + json.dumps({"env": dict(os.environ), "modules": [*sys.modules]}).encode())
    time.tzset()
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).close()
    with open(0, encoding="utf-8", closefd=False), _open_unbuffered(2) as devnull:
        code = "for it in (1, 'a'):\n    print(f'{it}', file=devnull)"
        exec(compile(io.StringIO(code).read(), FILENAME, "exec"), {"devnull": devnull})
    gc.freeze()


def _reset_interpreter(job: dict[str, Any], preloaded: dict[str, list[str]]) -> None:
    """Make this child look like an interpreter that has just started in the session's directory."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    inherited = dict(os.environ)
    for name in inherited.keys() - job["env"].keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in job["env"].items() if inherited.get(name) != value})
    time.tzset()
    sys.path.insert(0, job["cwd"])
    # Python validates bytecode by size and mtime in whole seconds, so it could miss a quick edit.
    sys.dont_write_bytecode = True
    # A module in the working directory takes precedence over a preloaded module of the same name.
    for package in filter(_has_module, preloaded):
        for name in preloaded[package]:
            del sys.modules[name]
    # The inherited streams were opened on other files, and wrongly report that they are seekable.
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = _open_unbuffered(1)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _open_unbuffered(2)  # type: ignore[misc]


def _has_module(name: str) -> bool:
    return os.access(f"{name}.py", os.F_OK) or os.access(f"{name}/__init__.py", os.F_OK)


def _open_unbuffered(fd: int) -> io.TextIOWrapper[Any]:
    raw = io.FileIO(fd, "w", closefd=False)
    return io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", write_through=True)


def _run(job: dict[str, Any]) -> None:
    """Run the program as `__main__`. On return, the interpreter joins threads and flushes files as usual."""
    code: str = job["code"]
    with suppress(OSError), open(job["script"], "w", encoding="utf-8") as script:
        script.write(code)
    hermes_tools.connect(job["tool_socket"])
    sys.modules["hermes_tools"] = hermes_tools
    module = ModuleType("__main__")
    module.__dict__.update({name: getattr(hermes_tools, name) for name in hermes_tools.__all__})
    module.__dict__.update(__file__=job["script"], __builtins__=builtins)
    spawn_support.prepare_parent(module, code, job["script"])
    sys.modules["__main__"] = module
    sys.argv[:] = [job["script"]]
    sys.excepthook = _show_traceback
    threading.excepthook = _show_thread_traceback
    try:
        exec(spawn_support.compile_program(code), module.__dict__)
    except SystemExit:
        raise
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _try_fast_exit() -> None:
    """Exit without the interpreter's slow shutdown, unless the program left an object that needs it."""
    streams = [sys.stdin, sys.stdout, sys.stderr]
    if streams != [sys.__stdin__, sys.__stdout__, sys.__stderr__]:
        return
    own = {id(it) for it in (*streams, *(it.buffer for it in streams), sys.stdin.buffer.raw)}  # type: ignore[union-attr]
    # After `gc.freeze`, only new objects are listed. One with a finaliser, such as a file, needs a normal
    # shutdown.
    new_objects = gc.get_objects()
    finalised = {kind for kind in set(map(type, new_objects)) - {socket.socket} if hasattr(kind, "__del__")}
    if all(id(it) in own for it in new_objects if type(it) in finalised):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _show_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print a traceback without the guest's own frames."""
    report = traceback.TracebackException(kind, error, trace)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith("<guest ")]
        pending += [earlier for earlier in (part.__cause__, part.__context__) if earlier]
    sys.stderr.write("".join(report.format()))


def _show_thread_traceback(failure: threading.ExceptHookArgs) -> None:
    """Print a thread's traceback. Python's own hook would not find the program's source lines."""
    if failure.exc_value is not None and failure.exc_type is not SystemExit:
        sys.stderr.write(f"Exception in thread {threading.current_thread().name}:\n")
        _show_traceback(failure.exc_type, failure.exc_value, failure.exc_traceback)
