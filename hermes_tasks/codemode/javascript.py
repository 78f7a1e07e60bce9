"""The `run_code` tool: TypeScript or JavaScript that can only compute and call tools."""

import json
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from hermes_tasks.catalog.schema import invalid
from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.codemode.engines import Engine, Engines
from hermes_tasks.codemode.failures import Failure, failed, over, past
from hermes_tasks.codemode.nested import CALL_LIMIT, NestedCalls, for_program
from hermes_tasks.config.profiles import Profile
from hermes_tasks.environments.invocation import Invocation
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES, MAX_NESTING, MIB, check_nesting
from hermes_tasks.model.cancellation import Cancellation
from hermes_tasks.model.endings import ending
from hermes_tasks.model.payload import Payload
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.model.text import well_formed

MAX_RESULT_BYTES = MIB
_CALL = re.compile(r'([0-9]{1,9}) ("(?:[^"\\]|\\.)*+") ')
_WHY = {"denied": "denied", "cancelled": "aborted"}


class _Run:
    """Everything that the engine sends is checked, as if the program had taken it over."""

    def __init__(self, call: Invocation, engine: Engine, program: Cancellation, nested: NestedCalls) -> None:
        self._log = b""
        self._masked_log = call.mask.stream()
        self._call = call
        self._limits = call.profile.code_mode
        self._engine = engine
        self._program = program
        self._nested = nested
        self._ceiling = 0
        self._unanswered: dict[int, int] = {}
        """The size of each call's arguments, which the worker holds for the program."""
        self._held = 0
        self._lock = threading.Lock()

    def result(self, code: str) -> Any:
        limits = self._limits
        self._engine.send(
            {
                "code": code,
                "names": self._call.catalog.names(),
                "cpu_seconds": limits.cpu_seconds,
                "memory_bytes": limits.max_memory_bytes,
                "stack_bytes": limits.max_stack_bytes,
                "log_bytes": limits.max_log_bytes,
                "argument_chars": MAX_ARGUMENT_BYTES,
                "result_chars": MAX_RESULT_BYTES,
            }
        )
        for lines in self._engine.batches(self._program):
            for kind, facts in self._without_logs(lines):
                if self._program.reason:
                    break
                if kind == "returned":
                    return self._returned(facts)
                self._hear(kind, facts, code)
        raise self._stopped()

    def _without_logs(self, lines: list[bytes]) -> Iterator[tuple[str, str]]:
        """Lines of the log that came together are one event."""
        messages = (line.decode(errors="replace").partition(" ")[::2] for line in lines)
        for kind, group in groupby(messages, itemgetter(0)):
            if kind != "log":
                yield from group
            elif (room := self._limits.max_log_bytes - len(self._log)) >= 0:
                data = well_formed("".join(str(json.loads(text)) for _, text in group)).encode()
                self._log += data[: room + 1]
                self._emit_log(data[:room].decode(errors="ignore"), is_last=False)

    def finish_log(self) -> dict[str, str]:
        """Returns the result's `logs`. Where the log is cut, the start of a secret is left out."""
        most = self._limits.max_log_bytes
        is_cut = len(self._log) > most
        self._emit_log("", is_last=not is_cut)
        text = self._call.mask.stream()(self._log[:most].decode(errors="ignore"), not is_cut)
        text = text.removesuffix("\n")
        if is_cut:
            self._call.notices.append(f"The log was cut at {most:,} bytes.")
            text += "\n[The log is cut here.]"
        return {"logs": text} if self._log else {}

    def _emit_log(self, text: str, *, is_last: bool) -> None:
        if masked := self._masked_log(text, is_last):
            self._call.emit("output", {"text": masked, "stream": "stdout"})

    def _hear(self, kind: str, facts: str, code: str) -> None:
        if kind == "ceiling":
            self._ceiling = int(facts)
        elif kind == "call" and (head := _CALL.match(facts)):
            with self._lock:
                self._unanswered[int(head[1])] = len(facts)
                self._held += len(facts)
            if self._held > self._limits.max_memory_bytes:
                raise past("memory", self._limits)
            tool = well_formed(json.loads(head[2]))
            self._nested.start(
                tool, Payload(facts[head.end() :].encode()), partial(self._reply, int(head[1]), tool)
            )
        elif kind == "failed":
            raise failed(Failure.model_validate(json.loads(facts)), code)
        else:
            raise past("memory", self._limits)

    def _reply(self, number: int, tool: str, result: Result) -> None:
        with self._lock:
            self._held -= self._unanswered.pop(number, 0)
        if (error := result.error) is None:
            self._engine.send({"id": number, "value": for_program(result)})
            return
        is_named = error.code in ("invalid_arguments", "unknown_tool")
        why = error.code if is_named else _WHY.get(result.status, "failed")
        facts = {
            "error": why,
            "code": error.code,
            "tool": tool,
            "message": error.message,
            "value": result.value,
        }
        self._engine.send({"id": number, "details": {**error.details, **facts}})

    def _returned(self, text: str) -> Any:
        if self._unanswered:
            self._call.notices.append(
                f"The program returned before {len(self._unanswered)} of its calls, which were cancelled. "
                "Await every call."
            )
        elif text == "null" and not (self._log or self._nested.count):
            self._call.notices.append(
                "The program gave nothing. `return` a value, and `await` async functions."
            )
        if len(text.encode()) <= MAX_RESULT_BYTES:
            with suppress(RecursionError, CallFailedError):
                check_nesting(value := json.loads(text))
                return value
        message = (
            f"What the program returned is over {MAX_RESULT_BYTES // MIB} MiB as JSON, or nested more than "
            f"{MAX_NESTING} deep. Return less."
        )
        raise over("memory", message)

    def _stopped(self) -> CallFailedError:
        reason, (code, peak) = self._program.reason, self._engine.ending()
        if reason in (CALL_LIMIT, "time_limit"):
            return past("calls" if reason == CALL_LIMIT else "wall", self._limits)
        if reason is not None:
            error = ending(reason)
            error.value = {"error": "aborted", "message": error.message}
            return error
        if code is not None and abs(code) == signal.SIGSEGV:
            return past("stack", self._limits)
        if peak > self._ceiling > 0:
            return past("memory", self._limits)
        if code == -signal.SIGPROF:
            return past("cpu", self._limits)
        message = f"The program's process ended unexpectedly, with the code {code}."
        return CallFailedError("tool_failed", message, value={"error": "aborted", "message": message})


def _run(engines: Engines, call: Invocation, arguments: Arguments) -> dict[str, Any]:
    code, limits = arguments["code"].removeprefix("\ufeff"), call.profile.code_mode
    if len(code.encode()) > limits.max_source_bytes:
        raise past("source", limits)
    if not code.strip():
        raise invalid("run_code", "'code' must not be empty.")
    with (
        call.cancellation.child(limits.timeout) as program,
        NestedCalls(
            call, program, "javascript", limits.max_tool_calls, limits.max_concurrent_calls
        ) as nested,
        engines.take() as engine,
    ):
        run = _Run(call, engine, program, nested)
        try:
            return {"result": run.result(code), "calls": nested.count, **run.finish_log()}
        except CallFailedError as error:
            error.value |= {"calls": nested.count, **run.finish_log()}
            raise
        finally:
            engines.replenish()


def _in_profile(profile: Profile) -> str:
    limits = profile.code_mode
    times = f"{limits.timeout:g} s, {limits.cpu_seconds:g} s of computing"
    return f"The limits: {times}, {limits.max_tool_calls} calls."


RUN_CODE = Tool(
    "run_code",
    "Run TypeScript or JavaScript that can only compute and call tools: it has no network, files, timers or "
    "imports. Use top-level `await`, and `return` a JSON value; `console` output comes back as `logs`. Each "
    "of this session's tools, but for those that run programs, is `await api.<tool>(parameters)`, and one "
    "that tool_search finds is `await api.<source_name>.<tool>(parameters)`. `api.tool_describe({name, "
    "format: 'typescript'})` gives a declaration. `Promise.all` runs calls side by side. One that is refused "
    "or fails throws an ApiError with `details`.",
    parameters("code", code=parameter("string", "The program.")),
    partial(_run, Engines()),
    in_profile=_in_profile,
    failure={"calls": 0},
)
