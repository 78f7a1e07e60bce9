"""Running a tool's work in a child process, with a copy of its call's masker."""

from functools import partial
from typing import TYPE_CHECKING, TypeVar

from hermes_tasks.model.masking import Learned, Masker
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.jobs import Limits, run_in_child

if TYPE_CHECKING:  # the fork server would load every backend with it
    from hermes_tasks.environments.invocation import Invocation

T = TypeVar("T")
_LEARNED = "learned"


def run_masking(call: "Invocation", work: "partial[T]", what: str, limits: Limits, *, is_small: bool) -> T:
    """Like `run_in_child`. `work` is given `mask`, and the call's masker learns the secrets that it meets."""
    task, imports = partial(_learning, work, call.mask), [work.func.__module__]
    try:
        value, learned = run_in_child(
            task, call.cancellation, what, limits, is_small=is_small, imports=imports
        )
    except CallFailedError as error:
        if _LEARNED in vars(error):
            call.mask.absorb(vars(error).pop(_LEARNED))
        raise
    call.mask.absorb(learned)
    return value


def _learning(work: "partial[T]", mask: Masker) -> tuple[T, Learned]:
    try:
        return work(mask=mask), mask.learned()
    except CallFailedError as error:  # its message may quote a file to a program
        vars(error)[_LEARNED] = mask.learned()
        raise
