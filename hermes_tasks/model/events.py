"""The events that `Call.events` and `Session.events` yield."""

from datetime import datetime
from typing import TYPE_CHECKING, Literal

from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.result import Message, Result, Status


class _Event(Message):
    """The fields that every event has."""

    type: str
    """The kind of event. Ignore kinds that you do not know."""
    call_id: str
    """The id of the call that the event is about. A nested call's id is `<parent id>.<n>`."""
    time: datetime
    """When the event happened."""
    cursor: str
    """The event's position in its stream. Pass it as `events(after=...)` to resume after this event."""


class Started(_Event):
    """A worker has started to run the call."""

    type: Literal["started"]
    worker: str
    """The name of the worker."""


class Output(_Event):
    """The call's command or program has printed something."""

    type: Literal["output"]
    text: str
    """The new output, which need not end at a line break."""
    stream: Literal["stdout", "stderr"]
    """The stream that the output was written to."""


class Progress(_Event):
    """A slow step, such as an image pull or an MCP call, has reported its progress."""

    type: Literal["progress"]
    message: str
    """A description of the progress, for a person to read."""


class NestedStarted(_Event):
    """A program or a plugin's tool has started a nested call."""

    type: Literal["nested_started"]
    tool: str
    """The name of the nested call's tool."""
    summary: str
    """A short description of the nested call's arguments."""


class NestedFinished(_Event):
    """A nested call has ended."""

    type: Literal["nested_finished"]
    tool: str
    """The name of the nested call's tool."""
    status: Status
    """How the nested call ended. See `Result.status`."""
    duration: float
    """How long the nested call took, in seconds."""


class ApprovalRequested(_Event):
    """The call, or one of its nested calls, is waiting for approval."""

    type: Literal["approval_requested"]
    request_id: str
    """The id to pass to `Client.answer`."""
    request: ApprovalRequest
    """What needs approval, and why."""


class ApprovalAnswered(_Event):
    """An approval request is no longer open."""

    type: Literal["approval_answered"]
    request_id: str
    """The id of the request."""
    choice: str
    """The answer (`once`, `session`, `always` or `deny`), or else `granted`, `timeout` or `withdrawn`."""
    approver: str | None = None
    """Who answered, if anyone did."""


class Finished(_Event):
    """The call has ended. This is always a call's last event."""

    type: Literal["finished"]
    result: Result
    """The call's result."""


class ProcessMatched(_Event):
    """A background process has printed text that matches one of its watch patterns. A session event."""

    type: Literal["process_matched"]
    process_id: str
    """The id by which the `process` tool knows the process."""
    pattern: str
    """The pattern that matched."""
    text: str
    """The output that matched."""


class ProcessExited(_Event):
    """A background process has exited. A session event."""

    type: Literal["process_exited"]
    process_id: str
    """The id by which the `process` tool knows the process."""
    exit_code: int
    """The process's exit code."""
    text: str
    """The last part of the process's output."""


class Unknown(_Event):
    """An event of a kind that this version does not know, sent by a newer worker."""

    schema_description = (
        "From a newer worker. To a type checker it has one type, so that a test of `type` tells the rest."
    )

    # At run time `type` is any string. A literal here lets type checkers narrow `Event` by its `type`.
    if TYPE_CHECKING:
        type: Literal["unknown"]


Event = (
    Started
    | Output
    | Progress
    | NestedStarted
    | NestedFinished
    | ApprovalRequested
    | ApprovalAnswered
    | Finished
    | ProcessMatched
    | ProcessExited
    | Unknown
)
"""Any event. Testing `event.type` narrows this union for a type checker."""
EVENT_TYPES: dict[str, type[Event]] = {
    "started": Started,
    "output": Output,
    "progress": Progress,
    "nested_started": NestedStarted,
    "nested_finished": NestedFinished,
    "approval_requested": ApprovalRequested,
    "approval_answered": ApprovalAnswered,
    "finished": Finished,
    "process_matched": ProcessMatched,
    "process_exited": ProcessExited,
}
