"""A tool call as the policy and the operator's hooks see it.

Large arguments are kept as JSON outside the worker's heap, and a child process parses them for each use.
"""

import gc
import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES, count_values
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.jobs import MIB, ChildLimits, run_in_child

T = TypeVar("T")
MAX_VALUES_FOR_HOOKS = 100_000
_BYTES_PER_VALUE = 400
_MAX_INLINE_BYTES_IF_SLOW = 8192


@dataclass(frozen=True)
class ToolCall:
    """A call that is in its session's scope and has valid arguments. Hooks receive this object."""

    profile: str
    session: str
    call_id: str
    parent_id: str | None
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class AcceptedCall:
    """A `ToolCall` with the payloads that hold its arguments if those are large."""

    call: ToolCall
    """If `as_json` is set, this has only a built-in tool's arguments, with those in `payloads` shortened."""
    may_hold_mask: bool = True
    """False if the arguments are known to contain no secret's mask."""
    as_json: Payload | None = None
    """All the arguments as JSON, or None if they are small."""
    payloads: dict[str, Payload] = field(default_factory=dict)
    """The full values of the tool's `payload_parameters`. Empty if the arguments are small."""

    def payload(self, name: str) -> Payload:
        """Return the full value of a string argument."""
        if name in self.payloads:
            return self.payloads[name]
        return Payload(self.call.arguments[name].encode())

    def encoded(self) -> Payload:
        """Return all the arguments as JSON."""
        return self.as_json or as_json(self.call.arguments)

    def apply(
        self, function: Callable[..., T], cancel_scope: CancelScope, *more: object, is_slow: bool = False
    ) -> T:
        """Return `function(call, *more)` for the full `ToolCall`, in a child process if the call is large.

        With `is_slow`, much smaller calls go to a child process too.
        """
        if self.as_json is None:
            return function(self.call, *more)
        return run_in_child(
            partial(_call_with_full_arguments, function, self.call, self.as_json, *more),
            cancel_scope,
            "Checking the arguments",
            parsing_limits(self.as_json.size),
            is_small=self.as_json.size <= (_MAX_INLINE_BYTES_IF_SLOW if is_slow else INLINE_BYTES),
            imports=[function.__module__],
        )

    @contextmanager
    def reserve_full_call(self, cancel_scope: CancelScope) -> Iterator[Callable[[], ToolCall]]:
        """Reserve worker memory for the full `ToolCall`, and yield a function that loads it."""
        if self.as_json is None:
            yield lambda: self.call
            return
        pickled, size = self.apply(_pickle_for_hooks, cancel_scope)
        with reserve(size, cancel_scope):
            yield lambda: pickle.loads(pickled.read())


def as_json(arguments: object) -> Payload:
    return Payload(json.dumps(arguments, ensure_ascii=False, separators=(",", ":")).encode())


def parsing_limits(size: int) -> ChildLimits:
    """Return a child process's limits for parsing `size` bytes of JSON, which can grow fiftyfold."""
    memory = 1024 * MIB if size > 4 * MIB else 512 * MIB
    return ChildLimits(
        memory_bytes=memory, cpu_seconds=5 + 2 * size / MIB, payload_bytes=4 * MAX_ARGUMENT_BYTES
    )


def _call_with_full_arguments(function: Callable[..., T], call: ToolCall, whole: Payload, *more: object) -> T:
    if whole.size > INLINE_BYTES:
        # This is a child process. The collector would rescan millions of new objects again and again.
        gc.disable()
    return function(replace(call, arguments=json.loads(whole.text())), *more)


def _pickle_for_hooks(call: ToolCall) -> tuple[Payload, int]:
    """Return the pickled call, and an estimate of the memory needed to load it and copy it for a hook."""
    if (values := count_values(call.arguments, MAX_VALUES_FOR_HOOKS + 1)) > MAX_VALUES_FOR_HOOKS:
        message = (
            f"The arguments hold over {MAX_VALUES_FOR_HOOKS:,} values, which is more than the operator's "
            "hooks are given. Send the data in parts."
        )
        raise CallFailedError("limit_exceeded", message, started=False, limit="arguments")
    pickled, is_ascii = pickle.dumps(call), json.dumps(call.arguments, ensure_ascii=False).isascii()
    return Payload(pickled), len(pickled) * (2 if is_ascii else 6) + values * _BYTES_PER_VALUE
