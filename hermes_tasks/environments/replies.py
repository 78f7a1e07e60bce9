"""Models of the messages that a guest sends.

Model-written code runs beside the guest and could impersonate it, so every message is validated before use.
"""

from binascii import a2b_base64
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, ValidationError

from hermes_tasks.common.payload import Payload
from hermes_tasks.model.reasons import MOVED_REASONS
from hermes_tasks.model.result import Message


def _decode_base64(value: object) -> object:
    return a2b_base64(value) if isinstance(value, str) else value


def _decode_base64_to_payload(value: object) -> object:
    return Payload(a2b_base64(value)) if isinstance(value, str) else value


def _refuse_moved(reason: str) -> str:
    if reason in MOVED_REASONS:
        raise ValueError("only the worker knows that")
    return reason


StopReason = Annotated[str, Field(pattern=r"^[a-z_]{1,30}$"), AfterValidator(_refuse_moved)]
Base64Bytes = Annotated[bytes, BeforeValidator(_decode_base64)]
Base64Payload = Annotated[InstanceOf[Payload], BeforeValidator(_decode_base64_to_payload)]
SessionRef = Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.[0-9a-f]{16}$")]
CpuMilliseconds = Annotated[int, Field(ge=0, le=2**53)]
ReplyT = TypeVar("ReplyT", bound=Message)


class ProtocolError(Exception):
    """The guest sent something that breaks the protocol."""


def parse_as(model: type[ReplyT], message: dict[str, Any]) -> ReplyT:
    """Validate a guest's message as `model`, or raise `ProtocolError`."""
    try:
        return model.model_validate(message)
    except ValidationError as error:
        raise ProtocolError from error


class Hello(Message):
    """The guest's reply to the handshake."""

    refusal: str | None = Field(None, max_length=100)
    calls: list[Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]] = Field([], max_length=1000)
    """The ids of the calls for which it keeps executions."""
    code_digest: str = Field("", max_length=100)
    secrets: dict[str, Annotated[str, Field(max_length=1000)]] = Field({}, max_length=1000)


class FinalMessage(Message):
    """The fields common to the last message of every request."""

    kind: Literal["done", "failed", "stopped"]
    notices: list[str] = Field(max_length=1000)
    stop_reason: StopReason | None = None
    """Why an execution was told to stop. The guest does that itself at the execution's deadline."""
    cpu_ms: CpuMilliseconds = 0


class CpuTimeEvent(Message):
    """The event `cpu_time`."""

    cpu_ms: CpuMilliseconds


class GuestDeadline(Message):
    """The time that an execution has left."""

    seconds: float = Field(ge=0, allow_inf_nan=False)
    reason: Literal["deadline", "time_limit"]


class AttachedMessage(Message):
    """The first message after a worker has attached to an execution."""

    deadline: GuestDeadline | None
    stop_reason: StopReason | None
    has_ended: bool


class ExecutionList(Message):
    """The reply to `executions`."""

    ids: list[Annotated[str, Field(max_length=300)]]
    was_dropped: bool


class FailureReply(Message):
    """The other fields of a final message whose kind is "failed"."""

    code: Literal["tool_failed", "limit_exceeded", "tool_unavailable", "blocked"]
    message: str
    details: dict[str, Any]


class OutputChunk(Message):
    """A piece of a running job's live output."""

    stream: Literal["stdout", "stderr"]
    data: Base64Bytes


class CapturedOutput(Message):
    """The start and the end of a stream. Nothing was cut if their sizes add up to `total`."""

    head: Base64Payload
    tail: Base64Payload
    total: int
    as_written: "CapturedOutput | None" = None
    """The same stream before redraws were applied, if it had any."""

    @property
    def size(self) -> int:
        return self.head.size + self.tail.size


class JobResult(Message):
    """The reply when a foreground command or program has ended."""

    exit_code: int
    stopped: bool
    stdout: CapturedOutput


class ProcessState(Message):
    """The state of a background process."""

    id: str = Field(pattern=r"^proc_[0-9a-f]{12}$")
    command: str = Field(max_length=1000)
    cwd: str = Field(max_length=10_000)
    pid: int | None = Field(ge=0, lt=2**32)
    started_at: float = Field(ge=0, lt=2**33)
    uptime: float = Field(allow_inf_nan=False)
    exit_code: int | None
    ending: Literal["exited", "process.kill", "environment", "lost"]
    """Why the process ended, if it has an `exit_code`. Redis stores the field under this name."""
    output: Base64Bytes = Field(max_length=1_000_000)
    dropped_lines: int = Field(ge=0, lt=2**46)


class ProcessEvent(Message):
    """An event about a background process, which the guest sends on the control channel."""

    type: Literal["process_started", "process_matched", "process_exited"]
    session_ref: SessionRef
    call_id: str = Field(max_length=100)
    process: ProcessState
    """Its `output` is the matching line for `process_matched`, and otherwise the process's log."""
    notify: bool
    """Whether the session asked for an event when the process exits."""
    pattern: str = Field("", max_length=1000)


class ActivityReply(Message):
    """The reply to `activity`."""

    idle_seconds: float = Field(ge=0, allow_inf_nan=False)
    longest_call_seconds: float = Field(0, ge=0, allow_inf_nan=False)


class WorkspaceReply(Message):
    """The reply to `workspace`."""

    workspace_is_empty: bool
    """Whether it has no files, and neither has a persistent home folder."""
    empty_parts: frozenset[Literal["workspace", "home"]] = frozenset()
    new_parts: frozenset[Literal["workspace", "home"]] = frozenset()
    """The parts that were created for this environment. An image or a start-up file may have filled them."""


class ExitReply(WorkspaceReply):
    """The reply to `exit`."""

    seen_files: dict[SessionRef, list[tuple[str, int, int]]]
    """For each session, the versions of the files that it last saw, oldest first."""
    cpu_ms: CpuMilliseconds = 0


class InfoReply(Message):
    """The reply to `info`."""

    os: str
    os_release: str
    machine: str
    python: str
    cwd: str
    workspace: str
