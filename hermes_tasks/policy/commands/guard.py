"""Judges a command, a program, or text typed into a process, by one profile's rules."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import CommandRule
from hermes_tasks.policy.commands.analysis import Trial
from hermes_tasks.policy.commands.command import UNKNOWN, TooDeepError
from hermes_tasks.policy.commands.rulebook import NOT_UNDERSTOOD, Rulebook
from hermes_tasks.policy.findings import Finding, digest, gravest

_KEYS = re.compile(r"\x1b\[[0-?]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class Circumstances:
    cwd: Callable[[], str] = str
    """Asked only if the verdict may depend on it."""
    check: Callable[[], None] = lambda: None
    """Is called often, and raises to stop the work."""
    before_parsing: Callable[[str], None] = lambda _: None
    """Is given Python that is about to be parsed, and may raise likewise."""
    needs_cwd: bool = False
    """Whether the verdict is already known to depend on `cwd`."""


NOWHERE = Circumstances()


class Guard:
    def __init__(self, profile: Profile, for_this_worker: Mapping[str, CommandRule] | None = None) -> None:
        self.rulebook = Rulebook(profile, for_this_worker or {})
        self._whole_commands = set(profile.command_allowlist)

    def shell(self, command: str, circumstances: Circumstances = NOWHERE) -> list[Finding]:
        script = command.removeprefix("\ufeff").replace("\r\n", "\n")
        findings = list(self._try(lambda trial: trial.shell.run(script), script, circumstances))
        findings += filter(None, [self.rulebook.denial([script.strip()])])
        is_listed = script.strip() in self._whole_commands
        return [it for it in dict.fromkeys(findings) if it.decision == "block" or not is_listed]

    def python(
        self, code: str, circumstances: Circumstances = NOWHERE, *, may_spawn: bool = True
    ) -> list[Finding]:
        """Without `may_spawn`, even a harmless command that it starts is asked about."""
        source = code.removeprefix("\ufeff")
        return list(self._try(lambda it: it.run_python(source, may_spawn=may_spawn), code, circumstances))

    def typed(
        self, text: str, command: str, circumstances: Circumstances = NOWHERE, earlier: str = ""
    ) -> list[Finding]:
        """What `text` adds to the findings of the running `command`, whose input it is after `earlier`."""
        lines, earlier = _KEYS.sub("\n", text), _KEYS.sub("\n", earlier)
        added = self._added(lines, command, earlier, circumstances)
        if earlier:
            # By itself too, since an earlier line that was abandoned may seem to quote it.
            added += self._added(lines, command, "", replace(circumstances, cwd=lambda: UNKNOWN))
        return list(added)

    def _added(
        self, lines: str, command: str, earlier: str, circumstances: Circumstances
    ) -> Counter[Finding]:
        text = command + lines
        before = self._try(lambda trial: trial.shell.run(command, earlier), text, circumstances)
        after = self._try(lambda trial: trial.shell.run(command, earlier + lines), text, circumstances)
        # Giving up is never old news, since the new lines were not reached.
        return after - Counter({it: n for it, n in before.items() if not it.rule.startswith("too_deep")})

    def _try(
        self, run: Callable[[Trial], object], text: str, circumstances: Circumstances
    ) -> Counter[Finding]:
        if self.rulebook.is_empty:
            return Counter()
        trial = self._trial(
            run, len(text), circumstances.cwd() if circumstances.needs_cwd else "", circumstances
        )
        if (
            trial.depends_on_cwd
            and not circumstances.needs_cwd
            and gravest(trial.findings).decision != "block"
            and (cwd := circumstances.cwd())
        ):
            trial = self._trial(run, len(text), cwd, circumstances)
        # A grant for what was not understood covers that text and no other.
        for vague in [it for it in trial.findings if it.rule in NOT_UNDERSTOOD]:
            trial.findings[vague._replace(rule=f"{vague.rule}:{digest(text)}")] = trial.findings.pop(vague)
        return trial.findings

    def _trial(
        self, run: Callable[[Trial], object], size: int, cwd: str, circumstances: Circumstances
    ) -> Trial:
        trial = Trial(self.rulebook, size, cwd, circumstances.check, circumstances.before_parsing)
        try:
            run(trial)
        except (TooDeepError, RecursionError):
            trial.give_up()
        return trial
