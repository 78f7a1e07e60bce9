"""Runs costly work that needs a call's masker in a child process, so that it cannot stall the worker.

The child gets a copy of the masker. Any secrets that the copy learns are merged back into the original.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.masking.masker import LearnedSecrets, Masker, StreamState
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload import inline
from hermes_tasks.offload.jobs import MIB, ChildLimits, run_in_child

T = TypeVar("T")
_LEARNED = "learned"
_MAX_DIRECT_BYTES = 1024
_MAX_INLINE_BYTES = 128 * 1024
_OUTPUT_LIMITS = ChildLimits(cpu_seconds=60, wall_seconds=600, answer_bytes=64 * MIB)
"""These are generous, because a profile may keep far more output than the default."""


class MaskingContext(Protocol):
    """The parts of a `ToolContext` that this package needs. It cannot import `tools`, a higher layer."""

    @property
    def mask(self) -> Masker: ...

    @property
    def cancel_scope(self) -> CancelScope: ...

    @property
    def notices(self) -> list[str]: ...


def run_with_masker(
    context: MaskingContext, work: "partial[T]", description: str, limits: ChildLimits, *, is_small: bool
) -> T:
    """Run `work` as `run_in_child` does, passing it the call's masker as the keyword `mask`."""
    return _run_in_child(work, context.mask, context.cancel_scope, description, limits, is_small)


def run_on_output(context: MaskingContext, work: "partial[T]", size: int) -> T:
    """Run `work` on `size` bytes of a job's output: directly, inline or in a child, depending on the size.

    Unlike `run_with_masker`, this also runs after a cancel, because a cancelled call still shows its output.
    """
    if size <= _MAX_DIRECT_BYTES:
        return work(mask=context.mask)
    if size <= _MAX_INLINE_BYTES:
        with suppress(inline.NotInlineError):
            return inline.run(partial(work, mask=context.mask), context.cancel_scope)
    description = "It ran, but reading its output"
    uncancellable = CancelScope.shielded(context.cancel_scope.root_session)
    return _run_in_child(work, context.mask, uncancellable, description, _OUTPUT_LIMITS, False)


class MaskedStream:
    """Masks a stream piece by piece, like `Masker.stream`, but offloads the large pieces."""

    def __init__(self, mask: Masker) -> None:
        self._mask = mask
        self._held = StreamState()

    def take(self, text: str, cancel_scope: CancelScope, *, is_last: bool) -> Iterator[str]:
        """Yield the masked text. Raise `CallFailedError` if the call is cancelled while a child works."""
        for start in range(0, len(text) or 1, _MAX_INLINE_BYTES):
            piece = text[start : start + _MAX_INLINE_BYTES]
            work = partial(_mask_piece, self._held, piece, is_last and start + _MAX_INLINE_BYTES >= len(text))
            if len(self._held.text) + len(piece) <= _MAX_DIRECT_BYTES:
                masked, self._held = work(mask=self._mask)
            else:
                description = "Masking the output"
                masked, self._held = _run_in_child(
                    work, self._mask, cancel_scope, description, _OUTPUT_LIMITS, True
                )
            yield masked


def _mask_piece(held: StreamState, piece: str, is_last: bool, mask: Masker) -> tuple[str, StreamState]:
    return mask.mask_chunk(held, piece, is_last=is_last)


def _run_in_child(
    work: "partial[T]",
    mask: Masker,
    cancel_scope: CancelScope,
    description: str,
    limits: ChildLimits,
    is_small: bool,
) -> T:
    task, imports = partial(_run_and_collect_secrets, work, mask), [work.func.__module__]
    try:
        value, learned = run_in_child(
            task, cancel_scope, description, limits, is_small=is_small, imports=imports
        )
    except CallFailedError as error:
        if _LEARNED in vars(error):
            mask.absorb(vars(error).pop(_LEARNED))
        raise
    mask.absorb(learned)
    return value


def _run_and_collect_secrets(work: "partial[T]", mask: Masker) -> tuple[T, LearnedSecrets]:
    try:
        return work(mask=mask), mask.learned()
    except CallFailedError as error:  # its message may quote a file, and a program will read it
        vars(error)[_LEARNED] = mask.learned()
        raise
