"""`ToolContext`: everything that a tool gets besides its arguments."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.suspension import Suspension
from hermes_tasks.common.text import shorten
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.session_env import SessionEnv
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.executions import CallExecutions, GuestRequest
from hermes_tasks.environments.guest_connection import Listener
from hermes_tasks.environments.output import Emit, LiveOutputEmitter
from hermes_tasks.environments.replies import ReplyT
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import Result
from hermes_tasks.tools.nested_tracker import NestedCallTracker
from hermes_tasks.tools.partial_reads import PartialReads
from hermes_tasks.toolsets.scope import MadeBy

RawArguments = str | Payload | Callable[[], str | Payload]
"""A call's arguments as JSON, or a function that fetches them."""


class Catalog(Protocol):
    """The tools that a call can reach, as `tool_search` and `tool_describe` present them."""

    def names(self) -> list[str]:
        """Return the names of the built-in tools, and the namespaces of the deferred tools."""

    def search(self, context: "ToolContext", query: str, limit: int) -> dict[str, Any]: ...

    def describe(self, context: "ToolContext", name: str, form: str) -> dict[str, Any]: ...


class Checkpoints(Protocol):
    """Saves and restores what the worker knows of a program's calls. See `execution/checkpoints.py`."""

    @property
    def last_number(self) -> int: ...

    def build_checkpoint(self, program: "ToolContext", call_id: str) -> Payload: ...

    def restore(self, program: "ToolContext", checkpoints: Payload) -> None: ...


@dataclass(frozen=True)
class ToolContext:
    """A tool's access to its call: the session, the profile, the environment and cancellation.

    `RunningCall.open_context` creates one for a top-level call. Each nested call gets a modified copy.
    """

    id: str
    """The call's id. A nested call has its parent's id, followed by a dot and a number."""
    session_ref: str
    """The session's key and token. They distinguish it from other sessions in its environment."""
    session_name: str
    profile_name: str
    profile: Profile
    mask: Masker
    """Mask text with this before truncating it, which could split a secret. The gate masks everything else.

    It leaves text unchanged if the result goes from the environment straight to a program.
    """
    path_rules: dict[str, Any]
    """The paths that the guest must refuse. Send them with each request that reads or writes files."""
    cancel_scope: CancelScope
    suspension: Suspension
    emit: Emit
    """Sends a live event to the caller. `progress` and `live_output` are built on it."""
    acquire_environment: Callable[[], Environment]
    """Tools call `environment` or `request` instead."""
    gate: Callable[["ToolContext", str, RawArguments], Result]
    """`Gate.run`, which takes a context, a tool's name and its arguments. A program's calls go through it."""
    catalog: Catalog
    ended_processes: Callable[[Callable[[str], bool]], Iterator[dict[str, Any]]]
    """Takes a predicate on process ids, and yields those of the session's processes that ended recently.

    It covers the session's earlier environments too.
    """
    executions: CallExecutions
    """`request` keeps this. Like the next two, it is what another worker needs to take the call over."""
    nested_calls: NestedCallTracker
    checkpoints: Checkpoints
    made_by: MadeBy = "gateway"
    notices: list[str] = field(default_factory=list)
    """Sentences to add to the result. A tool may append to it."""
    partial_reads: PartialReads = field(default_factory=PartialReads)
    """All calls of a program share this."""
    env: SessionEnv | None = None
    """The session's own variables. `request` sends them along, so that any guest has the current ones."""
    peek_input: Callable[[], bytes | None] | None = None
    """Returns the standard input of an `exec` for the guard, or None if it is too large to be checked."""
    add_engine_time: Callable[[float], None] = lambda _: None
    """Adds the CPU seconds of a program that ran on the worker to the session's usage."""
    person: str = ""
    """Who has opened a shell. The audit's summary starts with this."""

    @property
    def nested(self) -> bool:
        """Whether a program or a plugin made this call, and not the gateway."""
        return self.made_by != "gateway"

    def progress(self, message: str) -> None:
        """Send a progress event to the caller."""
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
        name: str,
        arguments: dict[str, Any],
        reply: type[ReplyT],
        *,
        until: CancelScope | None = None,
        listener: Listener | None = None,
        offsets: Mapping[str, int] | None = None,
        is_repeatable: bool = False,
    ) -> ReplyT:
        """Send a request to the guest, and return its reply validated as the model `reply`.

        `read` and `search` reply with unparsed JSON, so use `files.RawReply` for them. The request is
        cancelled when `until` ends, or by default after the profile's `terminal.timeout`.

        The request is an execution, which survives a cut stream and a change of worker. `listener` then gets
        the message `attached`, and the guest continues from `offsets`. A request that only inspects the
        environment, as the gate's do, must be marked `is_repeatable` instead.
        """
        environment = self.environment()
        if self.env:
            environment.remember_secrets(self.env.secrets)
            arguments = {**arguments, "session_env": [self.env.variables, self.env.secrets]}
        scope = nullcontext(until) if until else self.cancel_scope.child(self.profile.terminal.timeout)
        with scope as cancel_scope:
            request = GuestRequest(
                name,
                arguments,
                reply,
                cancel_scope,
                self.profile.terminal.reattach_seconds,
                session_ref=self.session_ref,
                notices=self.notices,
                listener=listener,
                offsets={} if offsets is None else offsets,
                is_nested=self.nested,
            )
            return (
                request.send(environment)
                if is_repeatable
                else self.executions.send(self.id, request, environment)
            )

    def live_output(self, until: CancelScope) -> LiveOutputEmitter:
        """Return an emitter of output events. A nested call emits none: its program decides what to print."""
        return LiveOutputEmitter(None if self.nested else self.emit, self.mask, until)
