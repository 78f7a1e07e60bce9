"""One profile's policy: all that it has against a call."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import get_args

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.config.security import CommandRule, ToolDecision
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.masking.masker import NO_MASK, Masker
from hermes_tasks.policy import masks, paths, tirith
from hermes_tasks.policy.calls import AcceptedCall, ToolCall
from hermes_tasks.policy.commands.bounded import BoundedGuard, Subject
from hermes_tasks.policy.commands.command import HOME
from hermes_tasks.policy.findings import Finding, digest, gravest
from hermes_tasks.policy.hooks import Hooks
from hermes_tasks.toolsets.names import is_read_only

_PLAN_MODE = "The session is in plan mode, in which only read-only tools run. Describe the change instead."
_BY_TOOL = {
    "ask": "The operator wants each use of {} approved.",
    "propose": "The operator wants each use of {} proposed.",
    "deny": "The operator does not allow {}.",
}


@dataclass(frozen=True)
class Situation:
    """What is known of a call's session. The functions ask its environment."""

    plan_mode: bool
    cancel_scope: CancelScope
    cwd: Callable[[], str]
    process: Callable[[str], tuple[Payload, str, str]]
    """Gives a background process's command, its first directory and the last of its input."""
    plugin: str | None = None
    """For a plugin's tool: the plugin, and a hash of its content and of the tool."""
    is_bridged: bool = False
    mask: Masker = NO_MASK


class Policy:
    def __init__(self, settings: ProfileSettings, own_paths: Sequence[Path], hooks: Hooks) -> None:
        self.fence = paths.fence(settings.profile.terminal, [*own_paths, *settings.files])
        self.hooks = hooks
        self._settings = settings
        self._profile = settings.profile

    def review(self, accepted: AcceptedCall, situation: Situation) -> list[Finding]:
        if not is_read_only(accepted.call.tool, self._profile.approvals.read_only):
            if situation.plan_mode:
                return [Finding("block", _PLAN_MODE)]
            if accepted.may_hold_mask and (
                findings := accepted.apply(masks.review, situation.cancel_scope, situation.mask)
            ):
                return findings
        findings = self._operators_view(accepted, situation)
        if gravest(findings).decision != "block":
            findings += self._guards_view(accepted, situation)
        return [it for it in findings if it.decision != "allow"]

    def _operators_view(self, accepted: AcceptedCall, situation: Situation) -> list[Finding]:
        """A hook knows the arguments, so its word replaces that of `approvals.tools`, unless that is deny."""
        call, opinions = accepted.call, self.hooks.before(accepted, situation.cancel_scope)
        is_exact = opinions or situation.plugin
        exactly = accepted.apply(_digest_of, situation.cancel_scope, situation.plugin) if is_exact else ""
        findings = [
            _finding(decision, reason, f"hook:{name}:{exactly}") for name, decision, reason in opinions
        ]
        tables = self._settings.managed_tools, self._profile.approvals.tools
        by_tool = self._decision_on(call.tool)
        rule = f"tool:{call.tool}:{exactly}" if situation.plugin else f"tool:{call.tool}"
        if by_tool == "deny" or (by_tool in ("ask", "propose") and not findings):
            findings.append(_finding(by_tool, _BY_TOOL[by_tool].format(call.tool), rule))
        elif by_tool is None and situation.plugin:
            findings.append(Finding("ask", "It is a plugin's tool.", rule))
        # Only by its own name: a glob is meant for the targets.
        by_bridge = situation.is_bridged and (tables[0].get("tool_call") or tables[1].get("tool_call"))
        if by_bridge and by_bridge != "allow":
            findings.append(_finding(by_bridge, _BY_TOOL[by_bridge].format("tool_call"), "tool:tool_call"))
        return findings

    def _decision_on(self, tool: str) -> ToolDecision | None:
        pools, profiles = self._settings.managed_tools, self._profile.approvals.tools
        return _decision_in(pools, tool) or _decision_in(profiles, tool)

    def _guards_view(self, accepted: AcceptedCall, situation: Situation) -> list[Finding]:
        arguments, cancel_scope = accepted.call.arguments, situation.cancel_scope
        match accepted.call.tool:
            case "terminal":
                workdir = re.sub(r"^~(?=/|$)", HOME, arguments.get("workdir") or ".")

                def cwd() -> str:
                    return workdir if workdir[0] == "/" else os.path.join(situation.cwd(), workdir)

                command = accepted.payload("command")
                findings = self._guard.judge(Subject("shell", command), cwd, cancel_scope)
                return self._with_tirith(findings, command, cancel_scope)
            case "execute_code":
                # A program must not be a way around the operator's word on `terminal`.
                may_spawn = self._decision_on("terminal") in (None, "allow")
                subject = Subject("python", accepted.payload("code"), may_spawn)
                return self._guard.judge(subject, situation.cwd, cancel_scope)
            case "process" if arguments["action"] in ("write", "submit", "close"):
                if self._guard.rulebook.is_empty:
                    return []
                command, start, typed = situation.process(arguments["session_id"].strip())
                subject = Subject(arguments["action"], accepted.payload("data"), command=command, typed=typed)
                return self._guard.judge(subject, lambda: start, cancel_scope)
        return []

    def _with_tirith(
        self, findings: list[Finding], command: Payload, cancel_scope: CancelScope
    ) -> list[Finding]:
        if not self._tirith or gravest(findings).decision == "block":
            return findings
        if command.size <= INLINE_BYTES and command.text().strip() in ("", *self._profile.command_allowlist):
            return findings
        more = tirith.scan(self._tirith, command, self._profile.security.tirith_timeout, cancel_scope)
        return findings + [
            tirith.bound_to(command, it) for it in more if not self._guard.rulebook.lists(it.rule)
        ]

    @cached_property
    def _tirith(self) -> str | None:
        is_wanted = self._profile.approvals.mode != "off" and not self._profile.terminal.is_isolated
        return tirith.find(self._profile.security) if is_wanted else None

    @cached_property
    def _guard(self) -> BoundedGuard:
        terminal, rules = self._profile.terminal, {}
        files = paths.as_seen_from(terminal, self._settings.files)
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


def _digest_of(call: ToolCall, plugin: str | None) -> str:
    return digest(json.dumps([call.tool, call.arguments, plugin], sort_keys=True))


def _decision_in(decisions: Mapping[str, ToolDecision], tool: str) -> ToolDecision | None:
    """That of the pattern with the most fixed characters, and of two such the stricter."""
    matching = [it for it in decisions.items() if fnmatchcase(tool, it[0])]
    if not matching:
        return None
    return max(matching, key=lambda it: (len(it[0].replace("*", "")), get_args(ToolDecision).index(it[1])))[1]


def _finding(decision: ToolDecision, reason: str, rule: str) -> Finding:
    return Finding("block" if decision == "deny" else decision, reason, rule)
