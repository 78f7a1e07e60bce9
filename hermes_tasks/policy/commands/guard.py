"""Judges a command, a program, or text typed into a process, by one profile's rules."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import CommandRule
from hermes_tasks.policy.commands.analysis import CommandAnalysis
from hermes_tasks.policy.commands.command import UNKNOWN, TooDeepError
from hermes_tasks.policy.commands.rulebook import NOT_UNDERSTOOD, Rulebook
from hermes_tasks.policy.findings import Finding, digest, most_severe

_CONTROL_KEYS = re.compile(r"\x1b\[[0-?]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class GuardContext:
    cwd: Callable[[], str] = str
    """Asked only if the verdict may depend on it."""
    checkpoint: Callable[[], None] = lambda: None
    """Is called often, and raises to stop the work."""
    before_parsing: Callable[[str], None] = lambda _: None
    """Is given Python that is about to be parsed, and may raise likewise."""
    needs_cwd: bool = False
    """Whether the verdict is already known to depend on `cwd`."""


DEFAULT_CONTEXT = GuardContext()


class Guard:
    def __init__(self, profile: Profile, worker_rules: Mapping[str, CommandRule] | None = None) -> None:
        self.rulebook = Rulebook(profile, worker_rules or {})
        self._whole_commands = set(profile.command_allowlist)

    def shell(self, command: str, context: GuardContext = DEFAULT_CONTEXT) -> list[Finding]:
        script = command.removeprefix("\ufeff").replace("\r\n", "\n")
        findings = list(self._analyze(lambda analysis: analysis.walker.run(script), script, context))
        findings += filter(None, [self.rulebook.check_deny_list([script.strip()])])
        is_listed = script.strip() in self._whole_commands
        return [it for it in dict.fromkeys(findings) if it.decision == "block" or not is_listed]

    def python(
        self, code: str, context: GuardContext = DEFAULT_CONTEXT, *, may_spawn: bool = True
    ) -> list[Finding]:
        """Without `may_spawn`, even a harmless command that it starts is asked about."""
        source = code.removeprefix("\ufeff")
        return list(self._analyze(lambda it: it.run_python(source, may_spawn=may_spawn), code, context))

    def typed(
        self, text: str, command: str, context: GuardContext = DEFAULT_CONTEXT, earlier: str = ""
    ) -> list[Finding]:
        """What `text` adds to the findings of the running `command`, whose input it is after `earlier`."""
        lines, earlier = _CONTROL_KEYS.sub("\n", text), _CONTROL_KEYS.sub("\n", earlier)
        added = self._added_findings(lines, command, earlier, context)
        if earlier:
            # By itself too, since an earlier line that was abandoned may seem to quote it.
            added += self._added_findings(lines, command, "", replace(context, cwd=lambda: UNKNOWN))
        return list(added)

    def _added_findings(
        self, lines: str, command: str, earlier: str, context: GuardContext
    ) -> Counter[Finding]:
        text = command + lines
        before = self._analyze(lambda analysis: analysis.walker.run(command, earlier), text, context)
        after = self._analyze(lambda analysis: analysis.walker.run(command, earlier + lines), text, context)
        # Giving up is never old news, since the new lines were not reached.
        return after - Counter({it: n for it, n in before.items() if not it.rule.startswith("too_deep")})

    def _analyze(
        self, run: Callable[[CommandAnalysis], object], text: str, context: GuardContext
    ) -> Counter[Finding]:
        if self.rulebook.is_empty:
            return Counter()
        analysis = self._analyze_once(run, len(text), context.cwd() if context.needs_cwd else "", context)
        if (
            analysis.depends_on_cwd
            and not context.needs_cwd
            and most_severe(analysis.findings).decision != "block"
            and (cwd := context.cwd())
        ):
            analysis = self._analyze_once(run, len(text), cwd, context)
        # A grant for what was not understood covers that text and no other.
        for vague in [it for it in analysis.findings if it.rule in NOT_UNDERSTOOD]:
            analysis.findings[vague._replace(rule=f"{vague.rule}:{digest(text)}")] = analysis.findings.pop(
                vague
            )
        return analysis.findings

    def _analyze_once(
        self, run: Callable[[CommandAnalysis], object], size: int, cwd: str, context: GuardContext
    ) -> CommandAnalysis:
        analysis = CommandAnalysis(self.rulebook, size, cwd, context.checkpoint, context.before_parsing)
        try:
            run(analysis)
        except (TooDeepError, RecursionError):
            analysis.report_too_deep()
        return analysis
