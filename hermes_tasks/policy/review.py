"""Applies one profile's policy to a call."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.config.security import CommandRule, ToolDecision
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.masking.masker import NO_MASK, Masker
from hermes_tasks.policy import masks, paths, tirith
from hermes_tasks.policy.calls import AcceptedCall, ToolCall
from hermes_tasks.policy.commands.bounded import BoundedGuard, GuardInput
from hermes_tasks.policy.commands.command import HOME
from hermes_tasks.policy.findings import Finding, digest, most_severe
from hermes_tasks.policy.hooks import Hooks
from hermes_tasks.toolsets.names import is_read_only

_PLAN_MODE_REASON = (
    "The session is in plan mode, in which only read-only tools run. Describe the change instead."
)
_TOOL_REASONS = {
    "ask": "The operator wants each use of {} approved.",
    "propose": "The operator wants each use of {} proposed.",
    "deny": "The operator does not allow {}.",
}


@dataclass(frozen=True)
class PolicyContext:
    """What the policy needs to know about a call besides its arguments.

    `cwd` and `process` query the session's environment, so they are called only when needed.
    """

    plan_mode: bool
    cancel_scope: CancelScope
    cwd: Callable[[], str]
    process: Callable[[str], tuple[Payload, str, str]]
    """Takes a background process's id, and returns its command, starting directory and most recent input."""
    plugin: str | None = None
    """For a plugin's tool, the plugin's name and the tool's identity."""
    via_tool_call: bool = False
    """Whether the call was made through `tool_call`."""
    mask: Masker = NO_MASK
    peek_input: Callable[[], bytes | None] | None = None
    """Set if the command has input. It returns that input, or None if there is too much to check."""


class Policy:
    """The rules of one profile. The gate asks it to review each call before the call runs."""

    def __init__(self, settings: ProfileSettings, own_paths: Sequence[Path], hooks: Hooks) -> None:
        self.path_rules = paths.build_path_rules(settings.profile.terminal, [*own_paths, *settings.files])
        self.hooks = hooks
        self._settings = settings
        self._profile = settings.profile

    @cached_property
    def digest(self) -> str:
        """A digest of the rules, which is the same in every worker that has the same code and settings."""
        settings, hooks = self._settings, self.hooks.pre_call_names
        sections = self._profile.model_dump_json(include={"approvals", "command_allowlist", "security"})
        others = [version("hermes-tasks"), settings.fingerprint, dict(settings.managed_tools), hooks]
        return digest(sections, json.dumps(others))

    def review(self, accepted: AcceptedCall, context: PolicyContext) -> list[Finding]:
        """Return the findings against a call. An empty list means that the call is allowed."""
        if not is_read_only(accepted.call.tool, self._profile.approvals.read_only):
            if context.plan_mode:
                return [Finding("block", _PLAN_MODE_REASON)]
            if accepted.may_hold_mask and (
                findings := accepted.apply(masks.review, context.cancel_scope, context.mask)
            ):
                return findings
        findings = self._operator_findings(accepted, context)
        if most_severe(findings).decision != "block":
            findings += self._guard_findings(accepted, context)
        return [it for it in findings if it.decision != "allow"]

    def _operator_findings(self, accepted: AcceptedCall, context: PolicyContext) -> list[Finding]:
        """Apply the operator's hooks and `approvals.tools`.

        A hook sees the arguments, so its verdict overrides `approvals.tools`, unless that says deny.
        """
        tool = accepted.call.tool
        verdicts = self.hooks.run_pre_call(accepted, context.cancel_scope)
        call_digest = ""
        if verdicts or context.plugin:
            call_digest = accepted.apply(_call_digest, context.cancel_scope, context.plugin)
        findings = [
            _to_finding(decision, reason, f"hook:{name}:{call_digest}") for name, decision, reason in verdicts
        ]
        by_tool = self._tool_decision(tool)
        rule = f"tool:{tool}:{call_digest}" if context.plugin else f"tool:{tool}"
        if by_tool == "deny" or (by_tool in ("ask", "propose") and not findings):
            findings.append(_to_finding(by_tool, _TOOL_REASONS[by_tool].format(tool), rule))
        elif by_tool is None and context.plugin:
            findings.append(Finding("ask", "It is a plugin's tool.", rule))
        if context.via_tool_call:
            findings += self._tool_call_findings()
        return findings

    def _tool_call_findings(self) -> list[Finding]:
        """Apply an entry for `tool_call` itself. Globs are ignored, since they are meant for its targets."""
        pool_tools, profile_tools = self._settings.managed_tools, self._profile.approvals.tools
        decision = pool_tools.get("tool_call") or profile_tools.get("tool_call")
        if decision is None or decision == "allow":
            return []
        return [_to_finding(decision, _TOOL_REASONS[decision].format("tool_call"), "tool:tool_call")]

    def _tool_decision(self, tool: str) -> ToolDecision | None:
        """Return the configured decision for a tool. The pool's policy overrides the profile's."""
        pool_tools, profile_tools = self._settings.managed_tools, self._profile.approvals.tools
        return _match_decision(pool_tools, tool) or _match_decision(profile_tools, tool)

    def _guard_findings(self, accepted: AcceptedCall, context: PolicyContext) -> list[Finding]:
        """Run the command guard, for the tools that run commands or code, or that type into a process."""
        arguments, cancel_scope = accepted.call.arguments, context.cancel_scope
        match accepted.call.tool:
            case "terminal":
                workdir = re.sub(r"^~(?=/|$)", HOME, arguments.get("workdir") or ".")

                def cwd() -> str:
                    return workdir if workdir[0] == "/" else os.path.join(context.cwd(), workdir)

                return self._check_command(accepted, context, cwd)
            case "execute_code":
                # A program must not bypass the operator's restriction on `terminal`.
                may_spawn = self._tool_decision("terminal") in (None, "allow")
                guard_input = GuardInput("python", accepted.payload("code"), may_spawn)
                return self._guard.check(guard_input, context.cwd, cancel_scope)
            case "process" if arguments["action"] in ("write", "submit", "close"):
                if self._guard.rulebook.is_empty:
                    return []
                command, start, typed = context.process(arguments["session_id"].strip())
                guard_input = GuardInput(
                    arguments["action"], accepted.payload("data"), command=command, typed=typed
                )
                return self._guard.check(guard_input, lambda: start, cancel_scope)
        return []

    def _check_command(
        self, accepted: AcceptedCall, context: PolicyContext, cwd: Callable[[], str]
    ) -> list[Finding]:
        """Check a command with the guard and tirith. Both see an `exec`'s variables and the same input."""
        command, exports = accepted.payload("command"), _build_exports(accepted.call.arguments.get("env"))
        findings, stdin = self._guard.check_command(
            command, exports, context.peek_input, cwd, context.cancel_scope
        )
        if self._tirith and (exports or stdin):
            command = Payload(exports.encode() + command.read() + (f"\n{stdin}" if stdin else "").encode())
        return self._add_tirith_findings(findings, command, context.cancel_scope)

    def _add_tirith_findings(
        self, findings: list[Finding], command: Payload, cancel_scope: CancelScope
    ) -> list[Finding]:
        if not self._tirith or most_severe(findings).decision == "block":
            return findings
        if command.size <= INLINE_BYTES and command.text().strip() in ("", *self._profile.command_allowlist):
            return findings
        more = tirith.scan(self._tirith, command, self._profile.security.tirith_timeout, cancel_scope)
        return findings + [
            tirith.narrow_grant(command, it)
            for it in more
            if not self._guard.rulebook.is_rule_allowlisted(it.rule)
        ]

    @cached_property
    def _tirith(self) -> str | None:
        is_wanted = self._profile.approvals.mode != "off" and not self._profile.terminal.is_isolated
        return tirith.find_executable(self._profile.security) if is_wanted else None

    @cached_property
    def _guard(self) -> BoundedGuard:
        """The command guard, with extra rules that protect this worker's process and configuration."""
        terminal, rules = self._profile.terminal, {}
        files = paths.paths_in_environment(terminal, self._settings.files)
        files += [it.replace(os.path.expanduser("~/"), f"{HOME}/", 1) for it in files]
        if files:
            pattern = re.compile(f"^({'|'.join(map(re.escape, files))})$")
            reason = "It changes the worker's configuration."
            rules["write_configuration"] = CommandRule(reason=reason, programs=re.compile(">"), path=pattern)
        if terminal.backend == "local" and not terminal.confine:
            pattern = re.compile(rf"(^| ){os.getpid()}( |$)")
            rules["kill_worker"] = CommandRule(
                reason="It kills the worker.",
                programs=re.compile("kill"),
                operands=pattern,
                unless=re.compile("-0"),
            )
        return BoundedGuard(self._profile, rules)


def _build_exports(env: dict[str, str] | None) -> str:
    """Return a line of bash that exports the variables of an `exec`, or "" if it has none."""
    if not env:
        return ""
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
    return f"export {assignments}\n"


def _call_digest(call: ToolCall, plugin: str | None) -> str:
    return digest(json.dumps([call.tool, call.arguments, plugin], sort_keys=True))


def _match_decision(decisions: Mapping[str, ToolDecision], tool: str) -> ToolDecision | None:
    """Return the decision of the matching glob with the most literal characters. The stricter wins a tie."""
    matching = [it for it in decisions.items() if fnmatchcase(tool, it[0])]
    if not matching:
        return None
    return max(matching, key=lambda it: (len(it[0].replace("*", "")), get_args(ToolDecision).index(it[1])))[1]


def _to_finding(decision: ToolDecision, reason: str, rule: str) -> Finding:
    return Finding("block" if decision == "deny" else decision, reason, rule)
