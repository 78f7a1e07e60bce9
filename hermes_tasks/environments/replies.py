"""What a guest may say. A model's code runs beside it, so nothing that it sends is used unchecked."""

from binascii import a2b_base64
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, InstanceOf, ValidationError

from hermes_tasks.common.payload import Payload
from hermes_tasks.model.result import Message


def _decode_base64(value: object) -> object:
    return a2b_base64(value) if isinstance(value, str) else value


def _decode_base64_to_payload(value: object) -> object:
    return Payload(a2b_base64(value)) if isinstance(value, str) else value


Base64Bytes = Annotated[bytes, BeforeValidator(_decode_base64)]
Base64Payload = Annotated[InstanceOf[Payload], BeforeValidator(_decode_base64_to_payload)]
SessionRef = Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.[0-9a-f]{16}$")]
ReplyT = TypeVar("ReplyT", bound=Message)


class ProtocolError(Exception):
    """The guest said something that no guest of ours would."""


def parse_as(model: type[ReplyT], message: dict[str, Any]) -> ReplyT:
    try:
        return model.model_validate(message)
    except ValidationError as error:
        raise ProtocolError from error


class Hello(Message):
    refusal: str | None = Field(None, max_length=100)
    secrets: dict[str, Annotated[str, Field(max_length=1000)]] = Field({}, max_length=1000)


class FinalMessage(Message):
    kind: Literal["done", "failed", "stopped"]
    notices: list[str] = Field(max_length=1000)


class FailureReply(Message):
    code: Literal["tool_failed", "limit_exceeded", "tool_unavailable", "blocked"]
    message: str
    details: dict[str, Any]


class OutputChunk(Message):
    stream: Literal["stdout", "stderr"]
    data: Base64Bytes


class CapturedOutput(Message):
    """The start and the end of a stream. They are the whole of it if their lengths add up to `total`."""

    head: Base64Payload
    tail: Base64Payload
    total: int
    as_written: "CapturedOutput | None" = None
    """The same stream before redraws were applied, if it had any."""

    @property
    def size(self) -> int:
        return self.head.size + self.tail.size


class JobResult(Message):
    exit_code: int
    stopped: bool
    stdout: CapturedOutput


class ProcessState(Message):
    id: str = Field(pattern=r"^proc_[0-9a-f]{12}$")
    command: str = Field(max_length=1000)
    cwd: str = Field(max_length=10_000)
    pid: int | None = Field(ge=0, lt=2**32)
    started_at: float = Field(ge=0, lt=2**33)
    uptime: float = Field(allow_inf_nan=False)
    exit_code: int | None
    ending: Literal["exited", "process.kill", "environment", "lost"]
    """What ended it, if it has an exit code."""
    output: Base64Bytes = Field(max_length=1_000_000)
    dropped_lines: int = Field(ge=0, lt=2**46)


class ProcessEvent(Message):
    type: Literal["process_started", "process_matched", "process_exited"]
    session_ref: SessionRef
    call_id: str = Field(max_length=100)
    process: ProcessState
    """Its output is the line that matched, or else its log."""
    notify: bool
    """Whether the session is to be told of its end."""
    pattern: str = Field("", max_length=1000)


class ActivityReply(Message):
    idle_seconds: float = Field(ge=0, allow_inf_nan=False)


class WorkspaceReply(Message):
    workspace_is_empty: bool


class ExitReply(WorkspaceReply):
    seen_files: dict[SessionRef, list[tuple[str, int, int]]]
    """For each session, the versions of the files that it last saw, oldest first."""


class InfoReply(Message):
    os: str
    os_release: str
    machine: str
    python: str
    cwd: str
    workspace: str
