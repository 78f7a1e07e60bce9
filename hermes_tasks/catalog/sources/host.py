"""A plugin's host: the process that imports it, and runs each of its calls in a thread.

It talks to the worker in JSON lines, on what were its standard input and output. Each line that it sends
is followed by `body_bytes` of text, which the worker passes on without parsing it.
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
    def __init__(self) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # what a plugin prints goes to the worker's log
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
    sys.dont_write_bytecode = True  # it would hide an edit made within the same second
    path = Path(target)
    if not path.is_absolute():
        return pkgutil.resolve_name(target)
    file = path / "__init__.py" if path.is_dir() else path
    is_free = path.stem.isidentifier() and importlib.util.find_spec(path.stem) is None
    # Last, and if need be under another name, so that a file called `email.py` hides no library.
    sys.path.append(str(path.parent))
    name = path.stem if is_free else "hermes_tasks_plugin"
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find_tool_functions(loaded: object) -> list[Any]:
    """An entry point may name a module, a tool or a list of tools. A package has its submodules' too."""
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
        location = (
            "" if isinstance(error, SyntaxError) else f" ({Path(where.filename).name}, line {where.lineno})"
        )
        sys.exit(f"{type(error).__name__}: {error}{location}")  # its last line is what `status` shows
    os._exit(0)  # a thread of the plugin's must not keep it alive
