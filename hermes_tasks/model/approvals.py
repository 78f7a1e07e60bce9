"""Approval requests, and the grants that their answers create."""

import os
import socket
from datetime import datetime
from typing import Any, Literal

from hermes_tasks.model.result import Message

Choice = Literal["once", "session", "always", "deny"]


class ApprovalRequest(Message):
    """A call that is waiting for someone to approve or deny it."""

    id: str
    """The id to pass to `Client.answer`. It is also the id of the waiting call."""
    parent_id: str | None = None
    """For a nested call, the id of the call that made it. Otherwise `None`."""
    profile: str
    """The profile of the call's session."""
    session: str
    """The id of the call's session."""
    tool: str
    """The name of the tool."""
    arguments: dict[str, Any]
    """The call's arguments."""
    reasons: list[str]
    """Why the call needs approval."""
    text: str
    """The whole request as text to show to a person, with secrets masked and control characters visible."""
    expires: datetime
    """When the call fails with `approval_timeout` if nobody has answered."""


class Grant(Message):
    """A standing approval, created by the answer `session` or `always`."""

    id: str
    """The id to pass to `Client.withdraw`."""
    profile: str
    """The profile in which the grant applies."""
    session: str | None = None
    """The session in which the grant applies, or `None` if it applies to the whole profile."""
    rule: str
    """The rule whose calls no longer need approval."""
    approver: str
    """Who gave the answer."""
    time: datetime
    """When the answer was given."""


def default_approver() -> str:
    """Return `user@host`, the name that the audit records when the approver gives none."""
    return f"{os.environ.get('USER') or os.getuid()}@{socket.gethostname()}"
