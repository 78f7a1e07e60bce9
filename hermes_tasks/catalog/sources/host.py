"""The plugin host: a process that imports one plugin and runs each of its calls in a thread.

The host exchanges JSON lines with the worker (see `plugin.py`) over its original stdin and stdout. Each line
from the host is followed by a body of `body_bytes` bytes, which the worker need not parse.

- The host sends `listed` once, with the plugin's tools.
- The worker sends `call`, and perhaps `cancel`. The host replies with `done`.
- The host sends `use` when the plugin calls a built-in tool with its ticket. The worker replies with `used`.
"""

import importlib.util
import itertools
import json
import logging
import os
import pkgutil
import sys
import threading
import traceback
from concurrent.futures import Future
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.model.result import Result
from hermes_tasks.plugin.function_tool import Context, FunctionTool, get_tool_options


class PluginHost:
    """Serves one plugin's tools to the worker until the worker closes the host's stdin."""

    def __init__(self) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        # Whatever a plugin prints goes to the worker's log, and cannot corrupt the protocol.
        os.dup2(2, 1)
        self._tools: dict[str, FunctionTool] = {}
        self._calls: dict[str, CancelScope] = {}
        self._ticket_calls: dict[int, Future[Result]] = {}
        self._numbers = itertools.count()
        self._write_lock = threading.Lock()

    def serve(self, target: str) -> None:
        listings, refused = [], {}
        for function in _find_tool_functions(_import_plugin(target)):
            try:
                if (tool := FunctionTool(function)).options.available():
                    listings.append(tool.listing.model_dump(mode="json"))
                    self._tools.setdefault(tool.listing.name, tool)
            except Exception as error:
                refused[getattr(function, "__name__", repr(function))] = str(error)
        self._send(op="listed", tools=listings, refused=refused)
        for message in map(json.loads, self._input):
            match message["op"]:
                case "call":
                    self._calls[message["id"]] = CancelScope()
                    threading.Thread(target=self._run, args=(message,), daemon=True).start()
                case "cancel" if cancel_scope := self._calls.get(message["id"]):
                    cancel_scope.cancel("requested")
                case "used":
                    self._ticket_calls.pop(message["number"]).set_result(
                        Result.model_validate(message["result"])
                    )

    def _run(self, message: dict[str, Any]) -> None:
        call_id = message["id"]
        ticket = (
            {"_use_ticket": partial(self._call_with_ticket, message["ticket"])} if message["ticket"] else {}
        )
        context = Context(message["profile"], message["session"], call_id, self._calls[call_id], **ticket)
        outcome = self._tools[message["tool"]].run(message["arguments"], context)
        del self._calls[call_id]
        self._send(outcome, op="done", id=call_id)

    def _call_with_ticket(self, ticket: str, tool: str, arguments: str) -> Result:
        """Ask the worker to run a built-in tool for the plugin, and wait for the result."""
        number = next(self._numbers)
        result = self._ticket_calls[number] = Future()
        self._send(arguments, op="use", number=number, ticket=ticket, tool=tool)
        return result.result()

    def _send(self, text: str = "", **message: Any) -> None:
        body = text.encode()
        line = json.dumps({**message, "body_bytes": len(body)}).encode() + b"\n"
        with self._write_lock:
            self._output.writelines((line, body))
            self._output.flush()


def _import_plugin(target: str) -> object:
    """Import a plugin from an absolute path or from an entry point's value."""
    # Cached bytecode would hide an edit made within the same second.
    sys.dont_write_bytecode = True
    path = Path(target)
    if not path.is_absolute():
        return pkgutil.resolve_name(target)
    file = path / "__init__.py" if path.is_dir() else path
    is_free = path.stem.isidentifier() and importlib.util.find_spec(path.stem) is None
    # The folder goes last on the path, and the module is renamed if its name is taken, so that a plugin
    # called `email.py` does not shadow a library.
    sys.path.append(str(path.parent))
    name = path.stem if is_free else "hermes_tasks_plugin"
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find_tool_functions(loaded: object) -> list[Any]:
    """Return the tool functions of a module and its submodules, of a list, or the one that `loaded` is."""
    found = list(loaded) if isinstance(loaded, list | tuple) else [loaded]
    if isinstance(loaded, ModuleType):
        modules = [it for name, it in list(sys.modules.items()) if name.startswith(f"{loaded.__name__}.")]
        found = [it for module in (loaded, *modules) for it in vars(module).values()]
    if not (functions := list(dict.fromkeys(filter(get_tool_options, found)))):
        sys.exit("It has no function under `@hermes_tasks.plugin.tool`.")
    return functions


def main(target: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        PluginHost().serve(target)
    except Exception as error:
        logging.exception("The plugin cannot be loaded")
        where = traceback.extract_tb(error.__traceback__)[-1]
        location = f" ({Path(where.filename).name}, line {where.lineno})"
        if isinstance(error, SyntaxError):  # its message already has the location
            location = ""
        # `hermes-tasks status` shows the last line of stderr.
        sys.exit(f"{type(error).__name__}: {error}{location}")
    # Exit even if the plugin has left threads running.
    os._exit(0)
