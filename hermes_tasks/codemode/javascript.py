"""The `run_code` tool, which runs TypeScript or JavaScript that can only compute and call tools."""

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
from hermes_tasks.codemode.engines import Engine, EngineFactory
from hermes_tasks.codemode.failures import (
    ProgramFailure,
    UnhandledRejection,
    custom_limit_error,
    describe_unhandled,
    limit_error,
    program_error,
)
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
"""Enough of a `call` line to hold everything except its arguments."""
_FAILURE_BYTES = 128 * 1024
_ERROR_KINDS = {"denied": "denied", "cancelled": "aborted"}


class _ProgramRun:
    """The worker's side of one running program: it reads the engine's messages, and starts the tool calls.

    Every message is validated, because a program might have taken control of the engine's process.
    """

    def __init__(
        self, context: ToolContext, engine: Engine, program: CancelScope, nested: NestedCalls
    ) -> None:
        self._log = b""
        self._masked_log: MaskedStream | None = MaskedStream(context.mask)
        self._context = context
        self._limits = context.profile.code_mode
        self._engine = engine
        self._program = program
        self._nested = nested
        self._ceiling = 0
        self._cpu_ms: int | None = None
        self._unhandled: UnhandledRejection | None = None
        self._unanswered: set[int] = set()

    def result(self, code: str) -> Payload:
        """Run the program, and return its return value as JSON. Raise `CallFailedError` if it fails."""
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
        for lines in self._engine.read_batches(self._program):
            for line in self._consume_logs(lines):
                if self._program.reason:
                    break
                if _get_kind(line) == b"returned":
                    return self._check_returned(_slice_from(len(b"returned "), line))
                self._handle_line(line, code)
        raise self._explain_stop()

    def measure_cpu_seconds(self) -> float:
        """Return the CPU time of a program that is over. One that has returned has reported that itself."""
        if self._cpu_ms is None:
            return self._engine.measure_cpu_seconds()
        return min(self._cpu_ms / 1000, self._limits.cpu_seconds)

    def _consume_logs(self, lines: list[Payload]) -> Iterator[Payload]:
        """Record the `log` lines, and yield the others. Consecutive `log` lines become one output event."""
        for kind, group in groupby(lines, _get_kind):
            if kind != b"log":
                yield from group
            elif (room := self._limits.max_log_bytes - len(self._log)) >= 0:
                data = replace_surrogates("".join(map(self._parse_log_line, group))).encode()
                self._log += data[: room + 1]
                self._emit_log(data[:room].decode(errors="ignore"), is_last=False)

    def _parse_log_line(self, line: Payload) -> str:
        max_bytes = 6 * self._limits.max_log_bytes + _HEAD_BYTES  # a JSON escape takes up to six bytes
        text = line.read(len(b"log "), max_bytes).decode(errors="replace")
        if not text.startswith('"') or line.size > max_bytes:
            raise limit_error("memory", self._limits)
        return str(json.loads(text))

    def finish_log(self) -> dict[str, str]:
        """Return the `logs` field of the result.

        If the log was cut inside a secret, that part is left out.
        """
        max_bytes = self._limits.max_log_bytes
        is_cut = len(self._log) > max_bytes
        self._emit_log("", is_last=not is_cut)
        work = partial(_mask_log, self._log[:max_bytes], is_cut)
        text = run_on_output(self._context, work, len(self._log)).removesuffix("\n")
        if is_cut:
            self._context.notices.append(f"The log was cut at {max_bytes:,} bytes.")
            text += "\n[The log is cut here.]"
        return {"logs": text} if self._log else {}

    def _emit_log(self, text: str, *, is_last: bool) -> None:
        if self._masked_log is None:
            return
        try:
            for masked in filter(None, self._masked_log.take(text, self._program, is_last=is_last)):
                self._context.emit("output", {"text": masked, "stream": "stdout"})
        except CallFailedError:  # stop streaming; the result will still have the log
            self._masked_log = None

    def _handle_line(self, line: Payload, code: str) -> None:
        """Handle a message other than `log` and `returned`."""
        kind, _, fields = line.read(0, _FAILURE_BYTES).partition(b" ")
        if kind == b"ceiling":
            self._ceiling = int(fields)
        elif kind == b"cpu" and fields.isdigit():
            self._cpu_ms = int(fields[:9])
        elif head := _CALL.match(line.read(0, _HEAD_BYTES)):
            self._unanswered.add(int(head[1]))
            if self._nested.held_bytes + line.size > self._limits.max_memory_bytes:
                raise limit_error("memory", self._limits)
            tool = replace_surrogates(json.loads(head[2]))
            self._nested.start(tool, _slice_from(head.end(), line), partial(self._reply, int(head[1]), tool))
        elif kind == b"unhandled" and not self._unhandled:
            self._unhandled = UnhandledRejection.model_validate(json.loads(fields.decode(errors="replace")))
            self._context.notices.append(describe_unhandled(self._unhandled, code))
        elif kind == b"failed":
            raise program_error(
                ProgramFailure.model_validate(json.loads(fields.decode(errors="replace"))), code
            )
        else:  # `exhausted`, or a line that only a damaged engine would send
            raise limit_error("memory", self._limits)

    def _reply(self, number: int, tool: str, result: Result) -> None:
        """Send a tool call's result to the program, where it resolves or rejects the call's promise."""
        self._unanswered.discard(number)
        if (error := result.error) is None:
            self._engine.send({"id": number, "value": to_program_value(result)})
            return
        is_named = error.code in ("invalid_arguments", "unknown_tool")
        kind = error.code if is_named else _ERROR_KINDS.get(result.status, "failed")
        fields = {
            "error": kind,
            "code": error.code,
            "tool": tool,
            "message": error.message,
            "value": result.value,
        }
        self._engine.send({"id": number, "details": {**error.details, **fields}})

    def _check_returned(self, text: Payload) -> Payload:
        """Check the size of the return value, and add a notice if the program probably forgot an `await`."""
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
            raise _result_too_large_error()
        return text

    def _explain_stop(self) -> CallFailedError:
        """Return the error for a program whose process ended without a result."""
        reason, (code, peak) = self._program.reason, self._engine.wait()
        if reason in (CALL_LIMIT, "time_limit"):
            return limit_error("calls" if reason == CALL_LIMIT else "wall", self._limits)
        if reason is not None:
            error = call_error(reason)
            error.value = {"error": "aborted", "message": error.message}
            return error
        if code is not None and abs(code) == signal.SIGSEGV:
            return limit_error("stack", self._limits)
        if peak > self._ceiling > 0:
            return limit_error("memory", self._limits)
        if code == -signal.SIGPROF:
            return limit_error("cpu", self._limits)
        message = f"The program's process ended unexpectedly, with the code {code}."
        return CallFailedError("tool_failed", message, value={"error": "aborted", "message": message})


def _mask_log(log: bytes, is_cut: bool, mask: Masker) -> str:
    return mask.stream()(log.decode(errors="ignore"), not is_cut)


def _get_kind(line: Payload) -> bytes:
    return line.read(0, 10).partition(b" ")[0]


def _slice_from(start: int, line: Payload) -> Payload:
    return Payload(line.read(it, CHUNK_BYTES) for it in range(start, line.size, CHUNK_BYTES))


def _parse_result(extra: dict[str, Any], returned: bytes) -> dict[str, Any]:
    with suppress(RecursionError, CallFailedError):
        check_nesting(value := json.loads(returned.decode(errors="replace")))
        return {"result": value, **extra}
    error = _result_too_large_error()
    error.value |= extra
    raise error


def _result_too_large_error() -> CallFailedError:
    message = (
        f"What the program returned is over {MAX_RESULT_BYTES // MIB} MiB as JSON, or nested more than "
        f"{MAX_NESTING} deep. Return less."
    )
    return custom_limit_error("memory", message)


def _run(engines: EngineFactory, context: ToolContext, arguments: Arguments) -> Any:
    source, limits = arguments["code"], context.profile.code_mode
    start = len(BOM_UTF8) if source.read(0, len(BOM_UTF8)) == BOM_UTF8 else 0
    if source.size - start > limits.max_source_bytes:
        raise limit_error("source", limits)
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
        run = _ProgramRun(context, engine, program, nested)
        try:
            returned = run.result(code)
        except CallFailedError as error:
            error.value |= {"calls": nested.count, **run.finish_log()}
            raise
        finally:
            context.add_engine_time(run.measure_cpu_seconds())
            engines.prefork()
        return parse_if_small(returned, partial(_parse_result, {"calls": nested.count, **run.finish_log()}))


def _describe_limits(profile: Profile) -> str:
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
    partial(_run, EngineFactory()),
    payload_parameters=("code",),
    describe_profile=_describe_limits,
    failure_value={"calls": 0},
)
