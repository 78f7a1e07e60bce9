"""Runs the operator's hooks, which see each call before it runs and each result afterwards."""

import logging
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from importlib.metadata import entry_points
from typing import Any, get_args

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.text import shorten
from hermes_tasks.config.security import ToolDecision
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.policy.timeouts import run_with_timeout

HOOK_TIMEOUT = 10
_STAGES = ("pre_call", "post_call")
logger = logging.getLogger(__name__)


HookVerdict = tuple[str, ToolDecision, str]
"""A hook's name, its decision and its reason."""


class Hooks:
    """The hooks installed under the `hermes_tasks.hooks` entry point. A hook that fails denies the call."""

    def __init__(self) -> None:
        self._by_stage: dict[str, list[tuple[str, Callable[..., object]]]] = {stage: [] for stage in _STAGES}
        for point in sorted(entry_points(group="hermes_tasks.hooks"), key=lambda it: it.name):
            try:
                loaded = point.load()
            # Starting without the hook would allow the calls that it is meant to stop.
            except Exception as error:
                raise ConfigError(f"The hook '{point.name}' cannot be loaded: {error!r}") from error
            names = (point.name, getattr(loaded, "__name__", ""))
            found = {it: getattr(loaded, it, loaded if it in names else None) for it in _STAGES}
            if not any(map(callable, found.values())):
                raise ConfigError(f"The hook '{point.name}' neither is nor has a pre_call or a post_call.")
            for stage, function in found.items():
                if callable(function):
                    self._by_stage[stage].append((point.name, function))

    def run_pre_call(self, call: AcceptedCall, cancel_scope: CancelScope) -> list[HookVerdict]:
        """Return the verdicts of the `pre_call` hooks.

        A call that is too large for hooks is refused here, before it runs, even if there are only `post_call`
        hooks.
        """
        if not any(self._by_stage.values()):
            return []
        with call.reserve_full_call(cancel_scope) as load:
            return list(self._run_stage("pre_call", get_args(ToolDecision), cancel_scope, load()))

    def run_post_call(self, call: AcceptedCall, result: Result, root_session: str) -> str | None:
        """Run the `post_call` hooks, even for a cancelled call. Return any reason to withhold the result."""
        cancel_scope = CancelScope.shielded(root_session)
        try:
            with call.reserve_full_call(cancel_scope) as load:
                verdicts = list(self._run_stage("post_call", ("allow", "deny"), cancel_scope, load(), result))
        except CallFailedError as error:
            return error.message
        return next((reason for _, decision, reason in verdicts if decision == "deny"), None)

    @property
    def pre_call_names(self) -> list[str]:
        return [name for name, _ in self._by_stage["pre_call"]]

    @property
    def has_post_call(self) -> bool:
        return bool(self._by_stage["post_call"])

    def _run_stage(
        self, stage: str, valid: tuple[str, ...], cancel_scope: CancelScope, *arguments: object
    ) -> Iterator[HookVerdict]:
        for name, function in self._by_stage[stage]:
            try:
                # Each hook gets copies, so that it cannot change a call that has already been checked.
                given: Any = run_with_timeout(
                    partial(function, *deepcopy(arguments)), HOOK_TIMEOUT, cancel_scope
                )
                if not isinstance(given, tuple):
                    given = (given, f"The hook '{name}' says so.")
                decision, reason = given
                if decision is not None and decision not in valid:
                    raise ValueError(f"It gave {decision!r}, and not None or one of {valid}.")
            except Exception:
                cancel_scope.raise_if_cancelled()
                logger.exception("The hook '%s' failed in %s", name, stage)
                decision, reason = "deny", f"The hook '{name}' failed, and the worker's log has more."
            if decision is not None:
                yield name, decision, shorten(str(reason), 500)
