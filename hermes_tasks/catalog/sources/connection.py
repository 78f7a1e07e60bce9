"""The interfaces between a `Source` and its connection to an MCP server or a plugin host."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.model.listing import Listing


class CallInfo(Protocol):
    """The part of `ToolContext` that a source needs. This package cannot import `tools`."""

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
    """How a connection reports to its source. The callbacks may be called from any thread."""

    on_listed: Callable[[list[Listing], Mapping[str, str]], object]
    """Takes the current tool listings, and a map from each invalid tool's name to the reason."""
    on_failed: Callable[[str], object]
    """Takes the reason why the connection is no longer usable."""
    on_unauthorized: Callable[[str], object]
    """Like `on_failed`, for a server that is up but rejects the worker's credentials or requires some."""
    on_stale: Callable[[], object]
    """Asks for a new connection for new calls. This one is closed once its running calls have ended."""


class SourceConnection(Protocol):
    """One run of a plugin host or a local MCP server, or one connection to a remote MCP server."""

    def call(self, name: str, context: Any, arguments: Payload, timeout_scope: CancelScope) -> Any:
        """Call a tool with JSON arguments and return its value. A large value is returned as `Unparsed`.

        Raise `InterruptedError` if `timeout_scope` ends first, and `ConnectionError` if the connection does.
        """

    def close(self, *, force: bool) -> None:
        """Start closing the connection, without waiting. With `force`, kill its process immediately."""


class Connector(Protocol):
    """Opens connections to one configured MCP server or plugin."""

    @property
    def is_process(self) -> bool: ...

    def revision(self) -> str:
        """Return a hash that changes when a new connection would run different code.

        Raise `OSError` if the code is missing.
        """

    def open(self, label: str, callbacks: ConnectionCallbacks) -> SourceConnection:
        """Start connecting, without waiting. `label` names the source in the log."""
