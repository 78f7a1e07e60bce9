"""`ToolContext`: everything that a tool gets besides its arguments."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.suspension import Suspension
from hermes_tasks.common.text import shorten
from hermes_tasks.config.profiles import Profile
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import Listener
from hermes_tasks.environments.output import Emit, LiveOutputEmitter
from hermes_tasks.environments.replies import ReplyT
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import Result
from hermes_tasks.toolsets.scope import MadeBy

RawArguments = str | Payload | Callable[[], str | Payload]
"""A call's arguments as JSON, or a function that fetches them."""


class Catalog(Protocol):
    """The tools that a call can use. `tool_search` and `tool_describe` are thin wrappers around this."""

    def names(self) -> list[str]:
        """Return the names of the built-in tools, and the namespaces of the deferred ones."""

    def search(self, context: "ToolContext", query: str, limit: int) -> dict[str, Any]: ...

    def describe(self, context: "ToolContext", name: str, form: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class ToolContext:
    """One call's view of the worker: its session, profile, cancel scope and environment.

    Most tools need only `request`, to have the guest do something, and `profile`, for their limits.
    """

    id: str
    """The call's id."""
    session_ref: str
    """Tells the guest which session is calling, since several sessions may share an environment."""
    session_name: str
    profile_name: str
    profile: Profile
    mask: Masker
    """Masks secrets. The gate masks every result, so a tool needs this only for text that it truncates.

    Truncating first could leave part of a secret that no longer matches. When a program reads from its own
    environment, this masker changes nothing.
    """
    path_rules: dict[str, Any]
    """The paths that the guest must refuse. Pass them with every request that names a file."""
    cancel_scope: CancelScope
    """Ends when the call is cancelled or times out. Long work must check it or wait on it."""
    suspension: Suspension
    emit: Emit
    """Publishes an event of this call to the client."""
    acquire_environment: Callable[[], Environment]
    """Returns the session's environment, starting it if necessary. Tools call `environment` instead."""
    gate: Callable[["ToolContext", str, RawArguments], Result]
    """Runs a program's nested call through the gate. It takes a context, a tool's name and JSON arguments."""
    catalog: Catalog
    ended_processes: Callable[[Callable[[str], bool]], Iterator[dict[str, Any]]]
    """Yields the session's recently ended background processes, from any environment, filtered by id."""
    made_by: MadeBy = "gateway"
    notices: list[str] = field(default_factory=list)
    """Append a remark here to show it to the model along with the result."""
    partly_read: dict[int, Literal["unfinished", "cut"]] = field(default_factory=dict)
    """The files that a program has read only in part. All its calls share this; see `partial_reads.py`."""

    @property
    def nested(self) -> bool:
        """Whether a program or a plugin made this call, rather than the gateway."""
        return self.made_by != "gateway"

    def progress(self, message: str) -> None:
        """Send a progress event to the client."""
        self.emit("progress", {"call_id": self.id, "message": shorten(self.mask(message), 1000)})

    def environment(self) -> Environment:
        """Return the session's environment, starting it if necessary."""
        self.cancel_scope.raise_if_cancelled()
        environment = self.acquire_environment()
        # The environment may hold secrets that the profile has since dropped or rotated.
        self.mask.add(environment.secrets)
        return environment

    def request(
        self,
        operation: str,
        arguments: dict[str, Any],
        reply: type[ReplyT],
        *,
        until: CancelScope | None = None,
        listener: Listener | None = None,
    ) -> ReplyT:
        """Run an operation in the guest, and return its reply validated as the model `reply`.

        The request is cancelled when `until` ends, or by default after the profile's `terminal.timeout`.
        """
        environment = self.environment()
        with nullcontext(until) if until else self.cancel_scope.child(self.profile.terminal.timeout) as limit:
            return environment.request(
                operation,
                arguments,
                reply,
                limit,
                session_ref=self.session_ref,
                notices=self.notices,
                listener=listener,
            )

    def live_output(self, until: CancelScope) -> LiveOutputEmitter:
        """Return an emitter for live output. A nested call emits none: its program decides what to show."""
        return LiveOutputEmitter(None if self.nested else self.emit, self.mask, until)
