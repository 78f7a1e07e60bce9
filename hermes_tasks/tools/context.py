"""Everything that a tool is given besides its arguments."""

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
    """The tools that a call can reach, as `tool_search` and `tool_describe` give them."""

    def names(self) -> list[str]:
        """Of the built-in ones, and of the others' namespaces."""

    def search(self, context: "ToolContext", query: str, limit: int) -> dict[str, Any]: ...

    def describe(self, context: "ToolContext", name: str, form: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class ToolContext:
    id: str
    session_ref: str
    """Tells its session from the others that share the environment."""
    session_name: str
    profile_name: str
    profile: Profile
    mask: Masker
    """For text that a tool is about to cut. The gate masks all the rest.

    It changes nothing where the result goes from the environment to a program.
    """
    path_rules: dict[str, Any]
    """The paths that the guest is to refuse."""
    cancel_scope: CancelScope
    suspension: Suspension
    emit: Emit
    acquire_environment: Callable[[], Environment]
    """Gives the session's environment, starting it if need be."""
    gate: Callable[["ToolContext", str, RawArguments], Result]
    """Where a program's own calls go: it takes a tool's name and its arguments as JSON."""
    catalog: Catalog
    ended_processes: Callable[[Callable[[str], bool]], Iterator[dict[str, Any]]]
    """Gives the session's background processes that ended lately in any environment, chosen by id."""
    made_by: MadeBy = "gateway"
    notices: list[str] = field(default_factory=list)
    partly_read: dict[int, Literal["unfinished", "cut"]] = field(default_factory=dict)
    """The files of which a program has got only a part. Its calls share this."""

    @property
    def nested(self) -> bool:
        return self.made_by != "gateway"

    def progress(self, message: str) -> None:
        self.emit("progress", {"call_id": self.id, "message": shorten(self.mask(message), 1000)})

    def environment(self) -> Environment:
        self.cancel_scope.raise_if_cancelled()
        environment = self.acquire_environment()
        self.mask.add(environment.secrets)  # its profile may have dropped or rotated some since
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
        """Without `until`, it has as long as a command has by default."""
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
        """A nested call's output is its program's to show or not."""
        return LiveOutputEmitter(None if self.nested else self.emit, self.mask, until)
