"""What a backend must do: start a guest somewhere, open a stream to it, destroy it, and list what it has."""

import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal

ID_PATTERN = re.compile(r"[0-9a-f]{32}")
"""Of an environment or a workspace. Whatever else a backend lists is not ours, and is left alone."""
NEEDS_PYTHON = "It needs Python 3.8 or later: install one there, or give its path in terminal.python"


@dataclass(frozen=True)
class BackendContext:
    """What is the same for all of a worker's backends."""

    namespace: str
    owner: str
    """The worker's name."""
    state: StateFolder
    private_paths: tuple[Path, ...] = ()
    """The worker's own files, which a sandboxed session must not see."""


@dataclass(frozen=True)
class Spec:
    """An environment that is to be made."""

    id: str
    workspace: str
    """A later environment of the same session gets the same name."""
    profile: str
    progress: Callable[[str], None]
    """Tells the waiting calls what is taking time. It raises if the environment is no longer wanted."""
    secret: str = field(repr=False)
    variables: Mapping[str, str] = field(repr=False)
    linger_seconds: float
    """How long the guest waits for a worker to come back."""
    secret_variables: Sequence[str] = ()
    """Names that the worker's own login profile must not hand over, whatever their values look like."""


class BackendError(Exception):
    """The environment cannot be had. The message names the cause, and a model will read it."""


class UnreachableError(BackendError):
    """No connection could be made, so nothing was started and nothing needs destroying."""


class Backend(ABC):
    """One is made for each set of settings, so making one must be cheap and reach nothing."""

    def __init__(self, context: BackendContext, terminal: Terminal) -> None:
        self.context = context
        self.terminal = terminal

    @property
    def destination(self) -> str:
        """Where the settings point. A session whose profile now points elsewhere moves without waiting."""
        return ""

    @property
    def persistent(self) -> bool:
        """Whether files outlive an environment."""
        return True

    @property
    def borrowed_folder(self) -> str | None:
        """The folder that stands in for the session's own workspace, if one does. It is never removed."""
        return self.terminal.cwd

    @abstractmethod
    def place(self) -> str:
        """The same for all workers that reach the same environments and workspaces."""

    @abstractmethod
    def create(self, spec: Spec) -> socket.socket:
        """Starts a guest, and gives a stream to it."""

    @abstractmethod
    def attach(self, environment: str) -> socket.socket | None:
        """A stream to its guest, or None if that is gone."""

    @abstractmethod
    def destroy(self, environment: str) -> None:
        """Ends it by force, with all that it started. It may be gone. A persistent workspace stays."""

    def ran_out_of_memory(self, environment: str) -> bool:
        """Whether its guest was killed for lack of memory. It is asked before `destroy`."""
        return False

    @abstractmethod
    def environments(self) -> list[str]:
        """The ids of this namespace's, whether or not they still run."""

    @property
    def can_adopt(self) -> bool:
        """Whether it can have a warm pool."""
        return not self.persistent or self.borrowed_folder is not None

    def adopt(self, warm_id: str, workspace: str) -> bool:
        """Gives a running spare's persistent workspace a session's name, unless one has that already."""
        return False

    def workspaces(self) -> list[str]:
        """The names of this namespace's persistent ones. A backend that has none can leave these out."""
        return []

    def workspace_modified(self, workspace: str) -> float | None:
        """When anything in it last changed, in Unix seconds. It is 0 if the workspace is empty or gone.

        It is asked only when several places have a copy. None means that the backend cannot tell.
        """
        return None

    def remove_workspace(self, workspace: str) -> None:  # noqa: B027
        """It may be gone already."""


class ImageBackend(Backend):
    """One whose environments are made from an image, with the workspace mounted in."""

    @property
    def persistent(self) -> bool:
        return self.terminal.container_persistent

    @property
    def borrowed_folder(self) -> str | None:
        return None  # whatever the directory is, the workspace is there too

    @property
    def python(self) -> str:
        return self.terminal.python or "python3"
