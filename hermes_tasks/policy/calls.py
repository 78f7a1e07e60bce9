"""A call as the policy sees it. All but small arguments are kept as JSON, and parsed again for each use."""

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
    """In scope, and with valid arguments."""

    profile: str
    session: str
    call_id: str
    parent_id: str | None
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class AcceptedCall:
    call: ToolCall
    """With `as_json` it has only a built-in tool's arguments, and those in `payloads` are abridged."""
    may_hold_mask: bool = True
    as_json: Payload | None = None
    """All of the arguments, unless they are small."""
    payloads: dict[str, Payload] = field(default_factory=dict)
    """The strings that the tool takes as payloads, unless the arguments are small."""

    def payload(self, name: str) -> Payload:
        if name in self.payloads:
            return self.payloads[name]
        return Payload(self.call.arguments[name].encode())

    def encoded(self) -> Payload:
        return self.as_json or as_json(self.call.arguments)

    def apply(
        self, function: Callable[..., T], cancel_scope: CancelScope, *more: object, is_slow: bool = False
    ) -> T:
        """Calls `function` with the whole `ToolCall` and `more`, in a child process if the call is large.

        A function that `is_slow` goes to a child for much smaller calls.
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
        """Reserves the memory for the whole call on the worker's heap, and gives a function that loads it."""
        if self.as_json is None:
            yield lambda: self.call
            return
        pickled, size = self.apply(_pickle_for_hooks, cancel_scope)
        with reserve(size, cancel_scope):
            yield lambda: pickle.loads(pickled.read())


def as_json(arguments: object) -> Payload:
    return Payload(json.dumps(arguments, ensure_ascii=False, separators=(",", ":")).encode())


def parsing_limits(size: int) -> ChildLimits:
    """Parsed JSON can take fifty times the size of its text."""
    memory = 1024 * MIB if size > 4 * MIB else 512 * MIB
    return ChildLimits(
        memory_bytes=memory, cpu_seconds=5 + 2 * size / MIB, payload_bytes=4 * MAX_ARGUMENT_BYTES
    )


def _call_with_full_arguments(function: Callable[..., T], call: ToolCall, whole: Payload, *more: object) -> T:
    if whole.size > INLINE_BYTES:
        gc.disable()  # in a child, where it would walk millions of new lists again and again
    return function(replace(call, arguments=json.loads(whole.text())), *more)


def _pickle_for_hooks(call: ToolCall) -> tuple[Payload, int]:
    """Also returns the memory that it takes to load the call and to copy it for a hook."""
    if (values := count_values(call.arguments, MAX_VALUES_FOR_HOOKS + 1)) > MAX_VALUES_FOR_HOOKS:
        message = (
            f"The arguments hold over {MAX_VALUES_FOR_HOOKS:,} values, which is more than the operator's "
            "hooks are given. Send the data in parts."
        )
        raise CallFailedError("limit_exceeded", message, started=False, limit="arguments")
    pickled, is_ascii = pickle.dumps(call), json.dumps(call.arguments, ensure_ascii=False).isascii()
    return Payload(pickled), len(pickled) * (2 if is_ascii else 6) + values * _BYTES_PER_VALUE
