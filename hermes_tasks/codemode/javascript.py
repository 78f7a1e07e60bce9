"""The `run_code` tool: TypeScript or JavaScript that can only compute and call tools."""

import json
import re
import signal
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from hermes_tasks.catalog.schema import invalid_arguments_error
from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.codemode.engines import Engine, Engines
from hermes_tasks.codemode.failures import Failure, Unhandled, failed, over, past, unhandled_notice
from hermes_tasks.codemode.nested import CALL_LIMIT, NestedCalls, to_program_value
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import parse_if_small
from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.common.text import replace_surrogates
from hermes_tasks.config.profiles import Profile
from hermes_tasks.environments.offloading import MaskedStream, run_on_output
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES, MAX_NESTING, MIB, check_nesting
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.tools.context import ToolContext

MAX_RESULT_BYTES = MIB
_CALL = re.compile(rb'call ([0-9]{1,9}) ("(?:[^"\\]|\\.)*+") ')
_HEAD_BYTES = 4096
"""Of a call's line, enough for all but its arguments."""
_FAILURE_BYTES = 128 * 1024
_WHY = {"denied": "denied", "cancelled": "aborted"}


class _Run:
    """Everything that the engine sends is checked, as if the program had taken it over."""

    def __init__(
        self, context: ToolContext, engine: Engine, program: CancelScope, nested: NestedCalls
    ) -> None:
        self._log = b""
        self._masked_log: MaskedStream | None = MaskedStream(context.mask, program)
        self._context = context
        self._limits = context.profile.code_mode
        self._engine = engine
        self._program = program
        self._nested = nested
        self._ceiling = 0
        self._unhandled: Unhandled | None = None
        self._unanswered: set[int] = set()

    def result(self, code: str) -> Payload:
        """Returns the JSON of what the program returned."""
        limits = self._limits
        self._engine.send(
            {
                "code": code,
                "names": self._context.catalog.names(),
                "cpu_seconds": limits.cpu_seconds,
                "memory_bytes": limits.max_memory_bytes,
                "stack_bytes": limits.max_stack_bytes,
                "log_bytes": limits.max_log_bytes,
                "argument_chars": MAX_ARGUMENT_BYTES,
                "result_chars": MAX_RESULT_BYTES,
            }
        )
        for lines in self._engine.batches(self._program):
            for line in self._without_logs(lines):
                if self._program.reason:
                    break
                if _kind(line) == b"returned":
                    return self._returned(_after(len(b"returned "), line))
                self._hear(line, code)
        raise self._stopped()

    def _without_logs(self, lines: list[Payload]) -> Iterator[Payload]:
        """Lines of the log that came together are one event."""
        for kind, group in groupby(lines, _kind):
            if kind != b"log":
                yield from group
            elif (room := self._limits.max_log_bytes - len(self._log)) >= 0:
                data = replace_surrogates("".join(map(self._logged, group))).encode()
                self._log += data[: room + 1]
                self._emit_log(data[:room].decode(errors="ignore"), is_last=False)

    def _logged(self, line: Payload) -> str:
        most = 6 * self._limits.max_log_bytes + _HEAD_BYTES  # an escape takes six bytes
        text = line.read(len(b"log "), most).decode(errors="replace")
        if not text.startswith('"') or line.size > most:
            raise past("memory", self._limits)
        return str(json.loads(text))

    def finish_log(self) -> dict[str, str]:
        """Returns the result's `logs`. Where the log is cut, the start of a secret is left out."""
        most = self._limits.max_log_bytes
        is_cut = len(self._log) > most
        self._emit_log("", is_last=not is_cut)
        work = partial(_whole_log, self._log[:most], is_cut)
        text = run_on_output(self._context, work, len(self._log)).removesuffix("\n")
        if is_cut:
            self._context.notices.append(f"The log was cut at {most:,} bytes.")
            text += "\n[The log is cut here.]"
        return {"logs": text} if self._log else {}

    def _emit_log(self, text: str, *, is_last: bool) -> None:
        if self._masked_log is None:
            return
        try:
            for masked in filter(None, self._masked_log.take(text, is_last=is_last)):
                self._context.emit("output", {"text": masked, "stream": "stdout"})
        except CallFailedError:  # the result has the rest
            self._masked_log = None

    def _hear(self, line: Payload, code: str) -> None:
        kind, _, facts = line.read(0, _FAILURE_BYTES).partition(b" ")
        if kind == b"ceiling":
            self._ceiling = int(facts)
        elif head := _CALL.match(line.read(0, _HEAD_BYTES)):
            self._unanswered.add(int(head[1]))
            if self._nested.held_bytes + line.size > self._limits.max_memory_bytes:
                raise past("memory", self._limits)
            tool = replace_surrogates(json.loads(head[2]))
            self._nested.start(tool, _after(head.end(), line), partial(self._reply, int(head[1]), tool))
        elif kind == b"unhandled" and not self._unhandled:
            self._unhandled = Unhandled.model_validate(json.loads(facts.decode(errors="replace")))
            self._context.notices.append(unhandled_notice(self._unhandled, code))
        elif kind == b"failed":
            raise failed(Failure.model_validate(json.loads(facts.decode(errors="replace"))), code)
        else:
            raise past("memory", self._limits)

    def _reply(self, number: int, tool: str, result: Result) -> None:
        self._unanswered.discard(number)
        if (error := result.error) is None:
            self._engine.send({"id": number, "value": to_program_value(result)})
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

    def _returned(self, text: Payload) -> Payload:
        if self._unanswered:
            self._context.notices.append(
                f"The program returned before {len(self._unanswered)} of its calls, which were cancelled. "
                "Await every call."
            )
        elif text.read(0, 5) == b"null" and not (self._log or self._nested.count or self._unhandled):
            self._context.notices.append(
                "The program gave nothing. `return` a value, and `await` async functions."
            )
        if text.size > MAX_RESULT_BYTES:
            raise _returned_too_much()
        return text

    def _stopped(self) -> CallFailedError:
        reason, (code, peak) = self._program.reason, self._engine.ending()
        if reason in (CALL_LIMIT, "time_limit"):
            return past("calls" if reason == CALL_LIMIT else "wall", self._limits)
        if reason is not None:
            error = call_error(reason)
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


def _whole_log(log: bytes, is_cut: bool, mask: Masker) -> str:
    return mask.stream()(log.decode(errors="ignore"), not is_cut)


def _kind(line: Payload) -> bytes:
    return line.read(0, 10).partition(b" ")[0]


def _after(start: int, line: Payload) -> Payload:
    return Payload(line.read(it, CHUNK_BYTES) for it in range(start, line.size, CHUNK_BYTES))


def _value(more: dict[str, Any], returned: bytes) -> dict[str, Any]:
    with suppress(RecursionError, CallFailedError):
        check_nesting(value := json.loads(returned.decode(errors="replace")))
        return {"result": value, **more}
    error = _returned_too_much()
    error.value |= more
    raise error


def _returned_too_much() -> CallFailedError:
    message = (
        f"What the program returned is over {MAX_RESULT_BYTES // MIB} MiB as JSON, or nested more than "
        f"{MAX_NESTING} deep. Return less."
    )
    return over("memory", message)


def _run(engines: Engines, context: ToolContext, arguments: Arguments) -> Any:
    source, limits = arguments["code"], context.profile.code_mode
    start = len(BOM_UTF8) * (source.read(0, len(BOM_UTF8)) == BOM_UTF8)
    if source.size - start > limits.max_source_bytes:
        raise past("source", limits)
    code = source.read(start).decode()
    if not code.strip():
        raise invalid_arguments_error("run_code", "'code' must not be empty.")
    with (
        context.cancel_scope.child(limits.timeout) as program,
        NestedCalls(
            context, program, "javascript", limits.max_tool_calls, limits.max_concurrent_calls
        ) as nested,
        engines.take() as engine,
    ):
        run = _Run(context, engine, program, nested)
        try:
            returned = run.result(code)
        except CallFailedError as error:
            error.value |= {"calls": nested.count, **run.finish_log()}
            raise
        finally:
            engines.replenish()
        return parse_if_small(returned, partial(_value, {"calls": nested.count, **run.finish_log()}))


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
    payload_parameters=("code",),
    describe_profile=_in_profile,
    failure_value={"calls": 0},
)
