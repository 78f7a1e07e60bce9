"""Parses a call's arguments and checks them against the tool's schema, in a child process if costly."""

import gc
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hermes_tasks.catalog.schema import Schema, SchemaCheck, TooCostlyError
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.masking.masker import Masker, contains_mask
from hermes_tasks.masking.secret_assignments import find_assigned_secrets
from hermes_tasks.model.arguments import decode_arguments, encode_arguments, has_more_values
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload import inline
from hermes_tasks.offload.jobs import run_in_child
from hermes_tasks.policy import descriptions
from hermes_tasks.policy.calls import as_json, parsing_limits

MAX_KEPT_CHARS = 2048
MAX_KEPT_VALUES = 100
"""Only arguments within both limits stay parsed while their call runs, since thousands of calls may run."""
MAX_NON_PAYLOAD_BYTES = 256 * 1024
MAX_NON_PAYLOAD_VALUES = 1000
"""Both limit those arguments of a built-in tool that it does not take as payloads."""
_ABRIDGED_CHARS = 200


@dataclass(frozen=True)
class ArgumentSpec:
    """What the arguments are checked against. There is no schema if the tool was not found."""

    schema: Schema | None
    payload_parameters: Sequence[str]
    is_built_in: bool
    mask: Masker


@dataclass(frozen=True)
class ParsedArguments:
    """The outcome of parsing and checking. `AcceptedCall` documents the last three fields."""

    summary: str
    """A short, masked description for the audit."""
    checked: SchemaCheck = field(default_factory=SchemaCheck)
    refusal: tuple[Any, str, dict[str, Any]] | None = None
    """The code, message and details of an error that the check raised. The audit still needs `summary`."""
    may_hold_mask: bool = True
    as_json: Payload | None = None
    payloads: dict[str, Payload] = field(default_factory=dict)

    def raise_if_refused(self) -> None:
        if self.refusal:
            code, message, details = self.refusal
            raise CallFailedError(code, message, **details)


def parse_arguments(text: str | Payload, spec: ArgumentSpec, cancel_scope: CancelScope) -> ParsedArguments:
    """Parse and check arguments on this thread if that is cheap, and otherwise in a child process."""
    if len(text) <= INLINE_BYTES:
        parse_inline = partial(_parse, text, spec, only_if_cheap=True)
        with suppress(TooCostlyError, inline.NotInlineError):
            return parse_inline() if len(text) <= MAX_KEPT_CHARS else inline.run(parse_inline, cancel_scope)
    work = partial(_parse_in_child, text, spec)
    return run_in_child(work, cancel_scope, "Checking the arguments", parsing_limits(len(text)))


def _parse_in_child(text: str | Payload, spec: ArgumentSpec) -> ParsedArguments:
    gc.disable()  # the collector would repeatedly scan millions of new lists
    return _parse(text, spec, only_if_cheap=False)


def _parse(text: str | Payload, spec: ArgumentSpec, *, only_if_cheap: bool) -> ParsedArguments:
    given = decode_arguments(_decode(text))
    mask = spec.mask.also_masking(find_assigned_secrets)
    summary = descriptions.summarise(given, mask, is_built_in=spec.is_built_in)
    try:
        checked = spec.schema.check(given, only_if_cheap=only_if_cheap) if spec.schema else SchemaCheck()
    except CallFailedError as error:
        return ParsedArguments(summary, refusal=(error.code, error.message, error.details))
    if checked.arguments is None or (
        len(text) <= MAX_KEPT_CHARS and not has_more_values(checked.arguments, MAX_KEPT_VALUES)
    ):
        return ParsedArguments(summary, checked)
    return _move_to_payloads(summary, checked, spec)


def _move_to_payloads(summary: str, checked: SchemaCheck, spec: ArgumentSpec) -> ParsedArguments:
    """Store large arguments as payloads. Keep parsed only what a built-in tool and the policy check."""
    arguments = checked.arguments or {}
    kept = dict(arguments) if spec.is_built_in else {}
    large = {name: kept[name] for name in spec.payload_parameters if name in kept}
    kept |= {name: _abridge(it) for name, it in large.items()}
    if has_more_values(kept, MAX_NON_PAYLOAD_VALUES) or as_json(kept).size > MAX_NON_PAYLOAD_BYTES:
        name = max(kept, key=lambda it: as_json(kept[it]).size)
        return ParsedArguments(summary, SchemaCheck(None, [*checked.problems, f"'{name}' is too large."]))
    parsed = ParsedArguments(summary, checked._replace(arguments=kept))
    if checked.problems:
        return parsed
    return replace(
        parsed,
        may_hold_mask=contains_mask(arguments),
        as_json=as_json(arguments),
        payloads={
            name: Payload((it if isinstance(it, str) else encode_arguments(it)).encode())
            for name, it in large.items()
        },
    )


def _decode(text: str | Payload) -> str:
    try:
        return text if isinstance(text, str) else text.text()
    except UnicodeDecodeError:
        raise CallFailedError("invalid_arguments", "The arguments are not UTF-8.") from None


def _abridge(value: object) -> object:
    """Return a short stand-in for a value. Blank strings stay blank, and different ones stay different."""
    if not isinstance(value, str):
        return {}
    if len(value) <= _ABRIDGED_CHARS:
        return value
    # The digest is spelled in spaces and tabs, so that it cannot make a blank string non-blank.
    digest = int.from_bytes(hashlib.sha256(value.encode()).digest())
    return value.strip()[:_ABRIDGED_CHARS] + f"{digest:0256b}".translate(str.maketrans("01", " \t"))
