"""The command guard's entry point."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import CommandRule
from hermes_tasks.policy.commands.analysis import CommandAnalysis
from hermes_tasks.policy.commands.command import INPUT, UNKNOWN, TooDeepError
from hermes_tasks.policy.commands.rulebook import NOT_UNDERSTOOD, Rulebook
from hermes_tasks.policy.findings import Finding, digest, most_severe

_CONTROL_KEYS = re.compile(r"\x1b\[[0-?]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class GuardContext:
    """The working directory for a check, and the callbacks that can interrupt the check."""

    cwd: Callable[[], str] = str
    """Returns the session's directory. It is called only if the findings may depend on it."""
    checkpoint: Callable[[], None] = lambda: None
    """Called often. It may raise to abort the check."""
    before_parsing: Callable[[str], None] = lambda _: None
    """Called with Python code that is about to be parsed. It may raise to abort the check."""
    needs_cwd: bool = False
    """Whether the findings are already known to depend on `cwd`."""


DEFAULT_CONTEXT = GuardContext()


class Guard:
    """Checks commands, Python programs and process input against one profile's rules. It runs nothing.

    Each method returns a list of findings, which is empty if the text is allowed.
    """

    def __init__(self, profile: Profile, worker_rules: Mapping[str, CommandRule] | None = None) -> None:
        self.rulebook = Rulebook(profile, worker_rules or {})
        self._whole_commands = set(profile.command_allowlist)

    def shell(
        self, command: str, context: GuardContext = DEFAULT_CONTEXT, stdin: str = "", exports: str = ""
    ) -> list[Finding]:
        """Check a bash command or script, which runs after the line `exports` and has the input `stdin`."""
        own = command.removeprefix("\ufeff").replace("\r\n", "\n")
        script = exports + own
        findings = list(self._analyze(lambda it: it.walker.run(script, stdin), script + stdin, context))
        # A glob can describe a whole pipeline or script, which no single command in it matches.
        texts = {script, own} if stdin in ("", INPUT, UNKNOWN) else {script, own, stdin}
        if denial := self.rulebook.check_deny_list([it.strip() for it in texts]):
            findings.append(denial)
        is_listed = script.strip() in self._whole_commands
        # An entry of the allowlist covers its own text, and not what the input makes of that.
        is_listed = is_listed and stdin in ("", INPUT)
        return [it for it in dict.fromkeys(findings) if it.decision in ("block", "allow") or not is_listed]

    def python(
        self, code: str, context: GuardContext = DEFAULT_CONTEXT, *, may_spawn: bool = True
    ) -> list[Finding]:
        """Check a Python program. Without `may_spawn`, even a harmless command in it needs approval."""
        source = code.removeprefix("\ufeff")
        return list(self._analyze(lambda it: it.run_python(source, may_spawn=may_spawn), code, context))

    def typed(
        self, text: str, command: str, context: GuardContext = DEFAULT_CONTEXT, earlier: str = ""
    ) -> list[Finding]:
        """Check `text` as input to the running `command`, after its `earlier` input.

        Only findings that the new text adds are returned.
        """
        lines, earlier = _CONTROL_KEYS.sub("\n", text), _CONTROL_KEYS.sub("\n", earlier)
        added = self._added_findings(lines, command, earlier, context)
        if earlier:
            # Also check the text by itself: an abandoned earlier line may leave a quote open, and so hide it.
            added += self._added_findings(lines, command, "", replace(context, cwd=lambda: UNKNOWN))
        return list(added)

    def _added_findings(
        self, lines: str, command: str, earlier: str, context: GuardContext
    ) -> Counter[Finding]:
        text = command + lines
        before = self._analyze(lambda analysis: analysis.walker.run(command, earlier), text, context)
        after = self._analyze(lambda analysis: analysis.walker.run(command, earlier + lines), text, context)
        # Keep `too_deep` even if it was found before, because then the new lines were never analysed.
        return after - Counter({it: n for it, n in before.items() if not it.rule.startswith("too_deep")})

    def _analyze(
        self, run: Callable[[CommandAnalysis], object], text: str, context: GuardContext
    ) -> Counter[Finding]:
        """Run an analysis, and repeat it with the session's directory if the findings depend on that."""
        if self.rulebook.is_empty:
            return Counter()
        cwd = context.cwd() if context.needs_cwd else ""
        analysis = self._analyze_once(run, len(text), cwd, context)
        if (
            analysis.depends_on_cwd
            and not context.needs_cwd
            and most_severe(analysis.findings).decision != "block"
            and (cwd := context.cwd())
        ):
            analysis = self._analyze_once(run, len(text), cwd, context)
        # Add the text's hash to these rules, so that a grant covers only this exact text.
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
