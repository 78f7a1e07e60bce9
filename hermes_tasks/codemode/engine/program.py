"""The main function of the process that runs one JavaScript program in QuickJS.

Standard input is a socket to the worker. The worker sends lines of JSON: first the program, then a reply to
each tool call. This process sends lines of the form `<kind> <payload>`, which `codemode/javascript.py` reads.
"""

import gc
import json
import os
import time
from importlib.resources import files
from typing import Any, NoReturn

import quickjs

from hermes_tasks.codemode.engine import confinement
from hermes_tasks.codemode.engine.rejections import track_rejections
from hermes_tasks.codemode.typescript.erase import UnerasableError, erase

PRELUDE = (files(__package__) / "prelude.js").read_text(encoding="utf-8")
_SLACK_BYTES = 2 * 1024 * 1024
_NEVER_SETTLES = "The program awaits a promise that nothing can settle. There are no timers."


class Program:
    """Hosts the QuickJS context, and passes messages between the worker and `prelude.js`."""

    def __init__(self) -> None:
        """Do all the setup that does not depend on the program, before the program arrives."""
        confinement.prepare()
        os.closerange(1, 3)
        self._input = os.fdopen(0, "rb", closefd=False)
        self._pending_calls = 0
        self._ceiling = 2**62
        self._peak_virtual_bytes = confinement.open_peak_size_reader()
        self._largest_reply = 0
        self._context = context = quickjs.Context()
        context.set_max_stack_size(0)  # a program can catch QuickJS's stack limit, but not the kernel's
        context.add_callable("__send", self._send)
        context.add_callable("__exhausted", self._exit_out_of_memory)
        prelude = context.eval(PRELUDE)
        self._receive = prelude("receive")
        self._tracker = track_rejections(context, prelude("track"))

    def run(self) -> None:
        if not (line := self._input.readline()):
            return
        request = json.loads(line)
        confinement.confine(request["cpu_seconds"], request["stack_bytes"])
        try:
            request["code"] = erase(request["code"])
        except UnerasableError as error:
            request["syntax_error"] = fields = {
                "name": "SyntaxError",
                "message": error.message,
                "line": error.line,
            }
            # Otherwise let QuickJS try, since the grammar lacks some valid syntax.
            if not error.may_be_javascript:
                self._send("failed", json.dumps({"error": "syntax_error", **fields}))
        # A program can catch QuickJS's memory limit too. It is therefore set a little above the ceiling,
        # which `_send` and the worker check.
        self._ceiling = self._peak_virtual_bytes() + request["memory_bytes"]
        self._write("ceiling", str(confinement.peak_bytes() + request["memory_bytes"]))
        self._context.set_memory_limit(request["memory_bytes"] * 9 // 8 + _SLACK_BYTES)
        try:
            self._receive(json.dumps(request))
            self._serve()
        except MemoryError:
            self._exit_out_of_memory()
        except quickjs.JSException as error:  # thrown by a callback that belongs to no promise
            message = str(error).partition("\n")[0]
            self._send("failed", json.dumps({"error": "program_error", "message": message[:10_000]}))

    def _serve(self) -> None:
        """Run the program's pending jobs, and feed it replies, until it returns or fails."""
        while True:
            while self._context.execute_pending_job():
                pass
            self._receive("")
            if not self._pending_calls:
                self._send("failed", json.dumps({"error": "program_error", "message": _NEVER_SETTLES}))
            if not (reply := self._input.readline().decode()):
                return
            self._pending_calls -= 1
            self._largest_reply = max(self._largest_reply, len(reply))
            self._receive(reply)

    def _send(self, kind: str, payload: str) -> None:
        """Send a message from the prelude to the worker. Exit if it ends the program."""
        # Python's copy of a reply does not count against the program.
        if self._peak_virtual_bytes() - self._largest_reply > self._ceiling:
            self._exit_out_of_memory()
        if kind == "call":
            self._pending_calls += 1
        self._write(kind, payload)
        if kind in ("returned", "failed"):
            os._exit(0)

    def _exit_out_of_memory(self, *_: Any) -> NoReturn:
        self._write("exhausted", "null")
        os._exit(0)

    def _write(self, kind: str, payload: str) -> None:
        # This spares the worker the wait for the process's end, after which the kernel reports the time.
        cpu_line = f"cpu {int(time.process_time() * 1000)}\n" if kind == "returned" else ""
        data = memoryview(f"{cpu_line}{kind} {payload}\n".encode())
        while data:
            data = data[os.write(0, data) :]


def main() -> None:
    gc.disable()  # a garbage collection would touch, and so copy, the shared pages
    Program().run()
