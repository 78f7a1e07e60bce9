"""What the supervision knows of one life of a process, or of one connection."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.model.listing import Listing


class CallInfo(Protocol):
    """The part of a call that a source needs."""

    @property
    def id(self) -> str: ...

    @property
    def profile_name(self) -> str: ...

    @property
    def session_name(self) -> str: ...

    @property
    def cancel_scope(self) -> CancelScope: ...

    def progress(self, message: str) -> None: ...


class ConnectionCallbacks(NamedTuple):
    """What a link tells its source, from any thread."""

    on_listed: Callable[[list[Listing], Mapping[str, str]], object]
    """With those that it had to refuse, and why."""
    on_failed: Callable[[str], object]
    on_unauthorized: Callable[[str], object]
    """Like `on_failed`, for a server that is up but turns away the worker's credentials, or the lack of them."""
    on_stale: Callable[[], object]
    """New calls are to go to a new link, and this one is closed once its own have ended."""


class SourceConnection(Protocol):
    def call(self, name: str, context: Any, arguments: Payload, timeout_scope: CancelScope) -> Any:
        """The arguments are JSON. A large answer is returned `Unparsed`.

        Raises `InterruptedError` if `timeout_scope` ends first, and `ConnectionError` if the link does.
        """

    def close(self, *, force: bool) -> None:
        """Without waiting."""


class Connector(Protocol):
    @property
    def is_process(self) -> bool: ...

    def revision(self) -> str:
        """Changes when a new link would lead to other code. Raises `OSError` if there is none."""

    def open(self, label: str, callbacks: ConnectionCallbacks) -> SourceConnection:
        """Without waiting."""
