"""Runs the guard in the worker while that is cheap, and otherwise in a child process with limits."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import CommandRule
from hermes_tasks.offload import inline
from hermes_tasks.offload.jobs import MIB, ChildFailedError, ChildLimits, run_in_child
from hermes_tasks.policy.commands.analysis import RUNS_INPUT, USES_INPUT
from hermes_tasks.policy.commands.command import INPUT, UNKNOWN
from hermes_tasks.policy.commands.guard import Guard, GuardContext
from hermes_tasks.policy.commands.rulebook import NOT_UNDERSTOOD
from hermes_tasks.policy.findings import Finding, digest

MAX_INLINE_BYTES = 32 * 1024
MAX_INLINE_PYTHON_CHARS = 8192
"""Longer Python code is parsed in a child process, because Python's parser cannot be interrupted."""
CPU_SECONDS = 20
MEMORY_BYTES = 512 * MIB
"""With `CPU_SECONDS`, the limits of the child process. Both are doubled for text over half a MiB."""
_TINY_BYTES = 1024
_PRELOADED = "hermes_tasks.policy.commands.preloaded"


class _NeedsDirectoryError(Exception):
    """The result depends on the session's directory, which has not been fetched yet."""


@dataclass(frozen=True)
class GuardInput:
    """A command, a Python program, or input for a running process, for the guard to check."""

    kind: Literal["shell", "python", "write", "submit", "close"]
    """"write", "submit" and "close" are the `process` tool's actions that send input to a command."""
    text: Payload
    may_spawn: bool = True
    """For Python: whether the program may start even harmless commands without approval."""
    command: Payload | None = None
    """For input to a process: the process's command."""
    typed: str = ""
    """For input to a process: the end of its earlier input."""
    stdin: str = ""
    """For a command: its input."""
    exports: str = ""
    """For a command: a line of bash that sets its own variables."""

    @property
    def size(self) -> int:
        return self.text.size + sum(map(len, (self.command or "", self.typed, self.stdin, self.exports)))

    def check(self, guard: Guard, context: GuardContext) -> list[Finding]:
        if self.kind == "shell":
            return guard.shell(self.text.text(), context, self.stdin, self.exports)
        if self.kind == "python":
            return guard.python(self.text.text(), context, may_spawn=self.may_spawn)
        end = max(map(self.typed.rfind, "\n\r")) + 1
        earlier, text = self.typed[:end], self.typed[end:]
        if self.kind != "close":
            text += self.text.text()
        if self.kind == "write":  # an unfinished line is checked by the call that finishes it
            text = text[: max(map(text.rfind, "\n\r\x04")) + 1]
        command = self.command.read().decode(errors="replace") if self.command else ""
        return guard.typed(text, command, context, earlier) if text else []


class BoundedGuard:
    """Wraps `Guard` so that no input can hold up the worker or exhaust its memory."""

    def __init__(self, profile: Profile, worker_rules: Mapping[str, CommandRule]) -> None:
        self._settings = profile, worker_rules
        self._guard = Guard(profile, worker_rules)
        self.rulebook = self._guard.rulebook

    def check(
        self, guard_input: GuardInput, cwd: Callable[[], str], cancel_scope: CancelScope
    ) -> list[Finding]:
        """Return the findings against the input.

        `cwd` may have to wait for the environment. So the guard first runs without the directory, and again
        with it only if it matters. No lock or child process is held while `cwd` is called.
        """
        if self.rulebook.is_empty:
            return []
        if guard_input.command is not None:
            return self._check(guard_input, GuardContext(partial(str, cwd())), cancel_scope)
        with suppress(_NeedsDirectoryError):
            return self._check(guard_input, GuardContext(_ask_for_directory), cancel_scope)
        return self._check(guard_input, GuardContext(partial(str, cwd()), needs_cwd=True), cancel_scope)

    def check_command(
        self,
        command: Payload,
        exports: str,
        peek_input: Callable[[], bytes | None] | None,
        cwd: Callable[[], str],
        cancel_scope: CancelScope,
    ) -> tuple[list[Finding], str]:
        """Return the findings against a command, and its input if they depend on that. Only then is it read.

        Input that is too large to fetch counts as unknown text, or as too long to check if it is run as code.
        """
        guard_input = GuardInput("shell", command, stdin=INPUT if peek_input else "", exports=exports)
        findings = self.check(guard_input, cwd, cancel_scope)
        if peek_input is None or not any(map(_depends_on_input, findings)):
            return findings, ""
        if (data := peek_input()) is not None:
            # bash drops NULs from a script, so they must not split a word here.
            stdin = data.replace(b"\0", b"").decode(errors="replace")
            return self.check(replace(guard_input, stdin=stdin), cwd, cancel_scope), stdin
        unchecked = self._too_deep_findings(guard_input) if RUNS_INPUT in findings else []
        return unchecked + self.check(replace(guard_input, stdin=UNKNOWN), cwd, cancel_scope), ""

    def _check(
        self, guard_input: GuardInput, context: GuardContext, cancel_scope: CancelScope
    ) -> list[Finding]:
        if guard_input.size <= MAX_INLINE_BYTES:
            # Load the tables first, so that this does not count against the time limit of the check.
            importlib.import_module(_PRELOADED)
            stoppable = replace(context, checkpoint=inline.checkpoint, before_parsing=_require_short)
            check_inline = partial(guard_input.check, self._guard, stoppable)
            if guard_input.size <= _TINY_BYTES:
                with suppress(inline.NotInlineError):
                    return inline.run_tiny(check_inline)
            with suppress(inline.NotInlineError):
                return inline.run(check_inline, cancel_scope)
        work = partial(_check_in_child, *self._settings, guard_input, context.cwd, context.needs_cwd)
        factor = 2 if guard_input.size > MIB // 2 else 1
        limits = ChildLimits(MEMORY_BYTES * factor, CPU_SECONDS * factor)
        try:
            return run_in_child(work, cancel_scope, "Checking the command", limits, imports=[_PRELOADED])
        except ChildFailedError as error:
            if error.cause == "start":
                raise
            return self._too_deep_findings(guard_input)

    def _too_deep_findings(self, guard_input: GuardInput) -> list[Finding]:
        """Report text that exceeded the limits. It might match any rule, so it is blocked if any rule can."""
        before = (guard_input.command or "", guard_input.typed, guard_input.exports)
        text = digest(*before, guard_input.text, guard_input.stdin)
        finding = self.rulebook.finding("too_deep")
        return [finding._replace(rule=f"too_deep:{text}")] if finding else []


def _depends_on_input(finding: Finding) -> bool:
    # A grant for text that was not understood is limited to that text, which includes the input.
    return finding in (RUNS_INPUT, USES_INPUT) or finding.rule.startswith(NOT_UNDERSTOOD)


def _require_short(code: str) -> None:
    if len(code) > MAX_INLINE_PYTHON_CHARS:
        raise inline.NotInlineError


def _ask_for_directory() -> str:
    raise _NeedsDirectoryError


def _check_in_child(
    profile: Profile,
    rules: Mapping[str, CommandRule],
    guard_input: GuardInput,
    cwd: Callable[[], str],
    needs_cwd: bool,
) -> list[Finding]:
    return guard_input.check(Guard(profile, rules), GuardContext(cwd, needs_cwd=needs_cwd))
