"""The result of a call."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from hermes_tasks.model.result_text import render_text

Status = Literal["ok", "error", "denied", "proposed", "cancelled", "timeout", "lost"]
"""How a call ended."""
ErrorCode = Literal[
    "unknown_tool",
    "invalid_arguments",
    "tool_failed",
    "limit_exceeded",
    "blocked",
    "approval_denied",
    "approval_timeout",
    "overloaded",
    "no_worker",
    "backend_unavailable",
    "tool_unavailable",
    "workspace_unreachable",
    "environment_lost",
    "worker_lost",
    "broker_reset",
    "cancelled",
    "timeout",
]
"""Why a call failed."""
DROPPED_NOTICE = (
    "The call has ended, and its status stands, but its output was dropped to keep the session within its "
    "storage budget."
)
# See `Message.schema_description`.
_TEXT_DESCRIPTION = (
    "What to hand to the model: `value` as JSON, with the notices inside it, or a text as it is."
)
_STATUS_OF: dict[ErrorCode, Status] = {
    "blocked": "denied",
    "approval_denied": "denied",
    "approval_timeout": "denied",
    "cancelled": "cancelled",
    "timeout": "timeout",
    "environment_lost": "lost",
    "worker_lost": "lost",
    "broker_reset": "lost",
}


def _replace_description(schema: dict[str, Any], model: type["Message"]) -> None:
    schema.pop("description", None)
    if model.schema_description:
        schema["description"] = model.schema_description


class Message(BaseModel):
    """The base class of the immutable models that are stored in Redis or sent through it."""

    # String values are mostly unique ids, so caching them would only fill pydantic's cache.
    model_config = ConfigDict(
        frozen=True, defer_build=True, cache_strings="keys", json_schema_extra=_replace_description
    )

    schema_description: ClassVar[str] = ""
    """The description in the class's JSON Schema, where pydantic would otherwise put the docstring.

    A plugin's tool may return a public model. Its schema is then part of the tool's identity, to which stored
    grants and proposals refer. So a docstring may be reworded, but a released description must not be.
    """


class CallError(Message):
    """Why a call failed."""

    code: ErrorCode
    """The kind of failure, for a program to test."""
    message: str
    """An explanation for a person or a model."""
    details: dict[str, Any] = {}
    """Further fields, which depend on `code`.

    For example, `invalid_arguments` has `violations`, and `overloaded` has `retry_after`. A call that was
    ended from outside has `reason` and `started`.
    """


class Receipt(Message):
    """A summary of one nested call, which is a call that a program or a plugin's tool made."""

    schema_description = "One nested call."

    id: str
    """The nested call's id, in the form `<parent id>.<n>`."""
    tool: str
    """The name of the tool."""
    decision: str
    """What the policy decided about the call, such as `allow` or `deny`."""
    status: Status
    """How the call ended. See `Result.status`."""
    duration: float
    """How long the call took, in seconds."""


class Proposal(Message):
    """A call that has not run, and that the gateway may apply."""

    schema_description = "A call that has not run, and that the gateway may apply."

    id: str
    """The id to pass to `Client.apply`."""
    tool: str
    """The name of the tool."""
    arguments: dict[str, Any]
    """The call's arguments."""
    text: str
    """A description of the call, to show to a person."""


class Result(Message):
    """The outcome of a call, whether it succeeded or failed."""

    status: Status
    """How the call ended.

    A command that exits with 1 is `ok`, and a program that raises is `error`. `lost` means that the call may
    have started and that its outcome is unknown.
    """
    value: Any = None
    """What the tool returned.

    After a failure it has a non-empty `error`, or the partial output and an exit code. If the output was
    dropped to stay within the storage budget, it has only `output_dropped`, a message and any exit code.
    """
    error: CallError | None = None
    """Why the call failed, or `None` if it did not."""
    calls: list[Receipt] = Field(default_factory=list)
    """A receipt for each nested call."""
    proposals: list[Proposal] = Field(default_factory=list)
    """The calls that were proposed instead of run."""
    notices: list[str] = Field(default_factory=list)
    """Things that the caller should know, such as that output was cut or that the environment restarted."""
    worker: str | None = None
    """The name of the worker that ran the call, if one did."""

    @computed_field(repr=False, description=_TEXT_DESCRIPTION)  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        """The text to give to the model: `value` and any notices as JSON. A string value stays plain text."""
        return render_text(self.value, self.notices)


def is_output_dropped(result: Result) -> bool:
    """Return whether the storage budget has displaced the tool's value, so that `value` only says so."""
    return DROPPED_NOTICE in result.notices


class CallFailedError(Exception):
    """Raised inside the package to end a call with a failed `Result`.

    The result's value is `{"error": message}`, updated with `value`. The other keyword arguments become
    `error.details`.
    """

    def __init__(
        self, code: ErrorCode, message: str, *, value: dict[str, Any] | None = None, **details: Any
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.value = value or {}
        self.details = details

    def result(self, shape: dict[str, Any] | None = None) -> Result:
        """Return the failed result. `shape` has defaults for the keys that the tool's results always have."""
        return Result(
            status=_STATUS_OF.get(self.code, "error"),
            value={**(shape or {}), "error": self.message, **self.value},
            error=CallError(code=self.code, message=self.message, details=self.details),
        )
