"""The interface that every backend implements.

A backend decides where commands run. It starts a guest (the small Python program in `hermes_tasks/guest/`) in
some environment, and returns a socket that is connected to it. The tools talk only to the guest, so a backend
never runs a tool's command or reads a file itself.

To add a backend, subclass the class that fits the target:

- `ContainerBackend` (`container.py`), for a service that can start a container and run a command in it. Write
  `place`, `start`, `execute`, `destroy` and `environments`. `modal.py` is an example.
- `SubprocessBackend` (`subprocess_backend.py`), for a program on the worker's machine that wraps the guest.
  Write `plan_launch`. `singularity.py` is an example.
- `Backend`, for anything else. `ssh.py` is an example.

Then register it. A built-in backend needs an entry in `config/builtin_backends.py`. Another package names its
subclass of `ContainerBackend` in the entry-point group `hermes_tasks.backends`.

For one environment the worker calls `place` and `create`, then `attach` whenever it must reconnect, and
finally `destroy`. Any worker that reaches the same place may make the last two calls. A periodic sweep calls
`environments` and `workspaces` to find what was left behind.
"""

import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal

ID_PATTERN = re.compile(r"[0-9a-f]{32}")
"""Matches an environment's id or a workspace's name. Anything else that a backend lists is left alone."""
NEEDS_PYTHON = "It needs Python 3.8 or later: install one there, or give its path in terminal.python"


@dataclass(frozen=True)
class BackendContext:
    """What all of a worker's backends have in common."""

    namespace: str
    """The fleet's namespace. Put it in names or labels, so that fleets that share a service stay apart."""
    owner: str
    """The worker's name."""
    state: StateFolder
    """The worker's state folder."""
    private_paths: tuple[Path, ...] = ()
    """The worker's own files, which a sandboxed session must not see."""


@dataclass(frozen=True)
class Spec:
    """Describes an environment that a backend is about to start.

    A `ContainerBackend` needs only `id`, `workspace`, `profile` and `progress`. The other fields are
    delivered to the guest for it, and may change.
    """

    id: str
    """The environment's id: 32 lowercase hexadecimal digits. The other methods get it as `environment`."""
    workspace: str
    """The workspace's name, in the same format. Every environment of one session gets the same name."""
    profile: str
    """The name of the session's profile."""
    progress: Callable[[str], None]
    """Sends a message about a slow step, such as an image pull, to the calls that are waiting.

    It raises an exception if the environment is no longer wanted. Let that propagate.
    """
    secret: str = field(repr=False)
    """What a worker must present to the guest in order to connect."""
    variables: Mapping[str, str] = field(repr=False)
    """The environment variables that the profile gives to commands."""
    linger_seconds: float
    """How long the guest waits for a worker to reconnect before it exits."""
    secret_variables: Sequence[str] = ()
    """Variables that the guest must not take from the worker's login profile, whatever their values."""
    is_temporary: bool = False
    """Whether the guest only reads an existing workspace, for no session. It must not create one."""
    new_parts: Sequence[str] = ()
    """Those of "workspace" and "home" that the backend is about to create. It fills this in itself."""


class BackendError(Exception):
    """Raised by a backend when it cannot do what was asked.

    If an environment fails to start, the waiting calls fail with `backend_unavailable` and this message. A
    model will read it, so name the cause and leave out credentials.
    """


class UnreachableError(BackendError):
    """The backend could not connect, so nothing was started and nothing needs to be destroyed."""


class Backend(ABC):
    """Starts, finds and destroys environments, and manages their workspaces.

    The worker creates instances often and calls them from many threads. The constructor must therefore be
    cheap and do no I/O, and an instance must be able to act on environments that another instance created.
    Report failures by raising `BackendError`.
    """

    def __init__(self, context: BackendContext, terminal: Terminal) -> None:
        self.context = context
        """The fleet's `namespace`, and the worker's name as `owner`."""
        self.terminal = terminal
        """The profile's `terminal` settings. Another package's own settings are in `backend_options`."""

    @property
    def destination(self) -> str:
        """Where the settings point, such as a host's name, as far as that is known without connecting.

        If a profile's destination changes, its sessions move to the new place without waiting for the old.
        """
        return ""

    @property
    def persistent(self) -> bool:
        """Whether a workspace outlives its environment."""
        return True

    @property
    def borrowed_folder(self) -> str | None:
        """The existing folder that replaces the session's own workspace, if any. It is never removed."""
        return self.terminal.cwd

    @abstractmethod
    def place(self) -> str:
        """Identify the daemon, host or account that holds this backend's environments and workspaces.

        Returns:
            A string that is equal for all workers that reach the same environments and workspaces, and
                different for all others. It must not change when a worker restarts.
        """

    @abstractmethod
    def create(self, spec: Spec) -> socket.socket:
        """Start a guest, send it its bundle (see `bundle.py`), and return a socket connected to it.

        The worker performs the handshake. After any error but `UnreachableError`, it calls `destroy`.
        """

    @abstractmethod
    def attach(self, environment: str) -> socket.socket | None:
        """Return a new socket connected to a running environment's guest.

        Earlier connections may have stalled without closing, so this must not depend on one.

        Returns:
            The socket, or None if there is evidence that the guest is gone or can never be reached again. The
                worker then destroys the environment.

        Raises:
            BackendError: If the guest cannot be reached now. It may still be running.
        """

    @abstractmethod
    def destroy(self, environment: str) -> None:
        """Kill an environment and everything that runs in it, but keep a persistent workspace.

        Args:
            environment: The environment's id. It is not an error if the environment is already gone.
        """

    def link_folders(self, environment: str, links: Mapping[str, str]) -> None:  # noqa: B027
        """Make symbolic links in an environment, where its guest may not write. Overriding this is optional.

        They lead from the paths that a workspace had before to its present one. A model may have chosen them.

        Args:
            environment: The environment's id.
            links: The target of each link, by its path. All are absolute, as the guest sees them.
        """

    def ran_out_of_memory(self, environment: str) -> bool:
        """Return whether the guest was killed for lack of memory. The worker asks before `destroy`."""
        return False

    @abstractmethod
    def environments(self) -> list[str]:
        """List this namespace's environments, including stopped ones that still need to be destroyed.

        The worker destroys each one that has no record in Redis, so never list another namespace's.

        Returns:
            The environments' ids.
        """

    @property
    def can_adopt(self) -> bool:
        """Whether it supports a warm pool. With workspaces of its own, that requires `adopt`."""
        return not self.persistent or self.borrowed_folder is not None

    def adopt(self, warm_id: str, workspace: str) -> bool:
        """Rename the workspace of the running warm environment `warm_id` to a session's `workspace`.

        Return False, and change nothing, if a workspace with that name exists already.
        """
        return False

    def workspaces(self) -> list[str]:
        """List this namespace's persistent workspaces. A backend without any need not override this.

        Returns:
            The workspaces' names, as given in `Spec.workspace`.

        Raises:
            BackendError: If the service cannot be asked. An empty list would mean that they are all gone.
        """
        return []

    def workspace_modified(self, workspace: str) -> float | None:
        """Report when anything in a workspace last changed. Overriding this is optional.

        The worker asks only when several places have a copy, in order to choose the newest.

        Args:
            workspace: The workspace's name.

        Returns:
            The time in Unix seconds, 0 if the workspace is empty or gone, or None if the backend cannot tell.
        """
        return None

    def remove_workspace(self, workspace: str) -> None:  # noqa: B027
        """Delete a persistent workspace and its files.

        Args:
            workspace: The workspace's name. It is not an error if the workspace is already gone.
        """


class ImageBackend(Backend):
    """A backend that starts each environment from an image, with the workspace mounted at `/workspace`."""

    @property
    def persistent(self) -> bool:
        """Whether a workspace outlives its environment. This follows `terminal.container_persistent`."""
        return self.terminal.container_persistent

    @property
    def borrowed_folder(self) -> str | None:
        return None  # `cwd` is a path in the image, and the workspace is mounted regardless

    @property
    def python(self) -> str:
        """The Python interpreter in the image."""
        return self.terminal.python or "python3"
