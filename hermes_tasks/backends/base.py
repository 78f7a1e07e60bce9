"""What a backend must do: start a guest somewhere, and open a stream to it."""

import socket
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from hermes_tasks.config.profiles import Terminal


@dataclass(frozen=True)
class Spec:
    """One session's environment."""

    profile: str
    session: str
    """Names the workspace, which a later session of the same name gets too."""
    token: str
    """Names the guest."""
    secret: str = field(repr=False)
    terminal: Terminal
    cwd: str | None
    linger_seconds: float
    """How long the guest waits for a worker to come back."""


class BackendError(Exception):
    """The environment cannot be had. The message names the cause."""


class Backend(ABC):
    @property
    @abstractmethod
    def place(self) -> str:
        """The same for all workers that reach the same workspaces."""

    @abstractmethod
    def attach(self, spec: Spec) -> socket.socket | None:
        """A stream to the session's guest, if one is running."""

    @abstractmethod
    def create(self, spec: Spec) -> socket.socket:
        """Starts a guest, and gives a stream to it."""

    @abstractmethod
    def explain(self, spec: Spec) -> str:
        """What a guest that did not start had to say."""

    @abstractmethod
    def detached(self, spec: Spec) -> None:
        """Called when a stream has ended, on a thread that may be kept for as long as the guest lives."""

    @abstractmethod
    def destroy(self, spec: Spec) -> None:
        """Ends the guest by force, with all that it started. The session's files stay."""
