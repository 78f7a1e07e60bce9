"""How a call ended."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from hermes_tasks.common.encoded import Encoded
from hermes_tasks.model.result_text import without_repeats

Status = Literal["ok", "error", "denied", "proposed", "cancelled", "timeout", "lost"]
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
STDERR_HEADING = "\n--- stderr ---\n"
DROPPED_NOTICE = (
    "The call has ended, and its status stands, but its output was dropped to keep the session within its "
    "storage budget."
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


class Message(BaseModel):
    # Values are mostly ids, which would only fill the cache.
    model_config = ConfigDict(frozen=True, defer_build=True, cache_strings="keys")


class CallError(Message):
    code: ErrorCode
    message: str
    details: dict[str, Any] = {}


class Receipt(Message):
    """One nested call."""

    id: str
    tool: str
    decision: str
    status: Status
    duration: float


class Proposal(Message):
    """A call that has not run, and that the gateway may apply."""

    id: str
    tool: str
    arguments: dict[str, Any]
    text: str


class Result(Message):
    status: Status
    value: Any = None
    error: CallError | None = None
    calls: list[Receipt] = Field(default_factory=list)
    proposals: list[Proposal] = Field(default_factory=list)
    notices: list[str] = Field(default_factory=list)
    worker: str | None = None

    @property
    def _is_dropped(self) -> bool:
        """Whether the tool's value is gone, and `value` only says so."""
        return DROPPED_NOTICE in self.notices

    def _with_proposals(self, shown: object) -> "Result":
        """`shown` is what the model sees of them."""
        if isinstance(self.value, Encoded):  # a program's, which is an object
            return self.model_copy(update={"value": self.value.with_keys(proposals=shown)})
        value = self.value if isinstance(self.value, dict) else {"result": self.value}
        return self.model_copy(update={"value": {**value, "proposals": shown}})

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        """What to hand to the model: `value` as JSON, with the notices inside it, or a text as it is."""
        if isinstance(self.value, str):
            return "\n\n".join([self.value, *(f"[{it}]" for it in self.notices)])
        value = without_repeats(_without_repeated_error(self.value))
        if self.notices:
            value = {**(value if isinstance(value, dict) else {"result": value}), "notices": self.notices}
        return json.dumps(value, ensure_ascii=False)


def _without_repeated_error(value: Any) -> Any:
    """A failed program's standard error is in both `output` and `error`. A model needs it only once."""
    match value:
        case {"output": str(output), "error": str(error)}:
            return {**value, "output": output.removesuffix(STDERR_HEADING + error)}
    return value


class CallFailedError(Exception):
    """Ends a call with a failed `Result`. `value` adds to, or replaces, the result's `{"error": message}`."""

    def __init__(
        self, code: ErrorCode, message: str, *, value: dict[str, Any] | None = None, **details: Any
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.value = value or {}
        self.details = details

    def result(self, shape: dict[str, Any] | None = None) -> Result:
        """`shape` has the keys that the tool's results have even on a failure."""
        return Result(
            status=_STATUS_OF.get(self.code, "error"),
            value={**(shape or {}), "error": self.message, **self.value},
            error=CallError(code=self.code, message=self.message, details=self.details),
        )
