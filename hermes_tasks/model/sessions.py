"""What a listing says about a session."""

from datetime import datetime

from hermes_tasks.model.result import Message


class Usage(Message):
    """What a session and its children have used since it was first opened."""

    calls: int
    """The top-level calls that were accepted."""
    cpu_seconds: float
    """The user and system time of its commands, programs and background processes."""
    stored_bytes: int
    """The bytes that its snapshots and saves take in the store."""


class SessionInfo(Message):
    """A top-level session, as `Client.sessions` found it."""

    id: str
    """The id with which the session was opened."""
    profile: str
    """The name of its profile."""
    labels: dict[str, str]
    """The labels with which it was last opened."""
    last_used: datetime
    """When its last call was submitted, or when it was first opened if it has had none."""
    is_live: bool
    """Whether it has a running environment."""
    usage: Usage
    """Its `calls`, `cpu_seconds` and `stored_bytes`."""
