"""Selects the command rules that apply in one profile."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache

from hermes_tasks.common.text import shorten
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import CommandRule
from hermes_tasks.policy.commands.table import load_table
from hermes_tasks.policy.findings import Finding

NOT_UNDERSTOOD = ("unparsed", "unresolved", "too_deep")
"""The rules that report text which the guard could not analyse."""


class Rulebook:
    """The built-in rules, the operator's rules, the allowlist and the deny list of one profile.

    `worker_rules` are treated as built-in. In an isolated environment, no built-in rule applies.
    """

    def __init__(self, profile: Profile, worker_rules: Mapping[str, CommandRule]) -> None:
        approvals = profile.approvals
        self._allowlisted_rules = {entry.lower().replace(" ", "_") for entry in profile.command_allowlist}
        self._allowed = [_glob(entry, 0) for entry in profile.command_allowlist]
        self._denied = {entry: _glob(entry, re.IGNORECASE) for entry in approvals.deny if entry}
        self._operator_rules = [
            (rule, Finding(rule.decision, rule.reason, f"rule:{name}"))
            for name, rule in approvals.rules.items()
            if rule.decision == "block" or not self.is_rule_allowlisted(name.lower())
        ]
        self._worker_rules = worker_rules
        self._is_isolated, self._is_off = profile.terminal.is_isolated, approvals.mode == "off"
        self.rules_for = lru_cache(512)(self._rules_for)
        self.has_operator_rules = bool(self._operator_rules or self._denied)
        self.is_empty = self._is_isolated and not self.has_operator_rules

    @cached_property
    def _built_in_rules(self) -> dict[str, tuple[CommandRule, Finding]]:
        """The built-in rules that apply. They are loaded lazily, as most Python programs need none."""
        rules_by_name = {} if self._is_isolated else {**load_table().rules, **self._worker_rules}
        return {
            name: (rule, Finding(rule.decision, rule.reason, name, is_built_in=True))
            for name, rule in rules_by_name.items()
            if name not in NOT_UNDERSTOOD
            and (rule.decision == "block" or not (self._is_off or self.is_rule_allowlisted(name)))
        }

    def _not_understood(self, name: str) -> Finding | None:
        """Return the finding for text that could not be analysed.

        Such text might match any rule, so even `mode: off` asks for approval if the operator has rules.
        """
        has_operator_rules, rule = self.has_operator_rules, load_table().rules[name]
        rules = (*self._built_in_rules.values(), *self._operator_rules)
        can_block = self._denied or any(it.decision == "block" for it, _ in rules)
        finding = Finding(rule.decision if can_block else "ask", rule.reason, name, not has_operator_rules)
        is_waived = self.is_rule_allowlisted(name) or (self._is_off and not has_operator_rules)
        return finding if finding.decision == "block" or not is_waived else None

    def finding(self, rule: str) -> Finding | None:
        """Return the finding for a built-in rule, or None if the rule does not apply in this profile."""
        if rule in NOT_UNDERSTOOD:
            return self._not_understood(rule)
        return self._built_in_rules[rule][1] if rule in self._built_in_rules else None

    def is_rule_allowlisted(self, rule: str) -> bool:
        return rule in self._allowlisted_rules

    def is_command_allowlisted(self, spellings: Iterable[str]) -> bool:
        return any(allowed.match(it) for it in spellings if it for allowed in self._allowed)

    def check_deny_list(self, spellings: list[str]) -> Finding | None:
        for entry, denied in self._denied.items():
            if any(map(denied.match, spellings)):
                return Finding("block", f"It matches '{shorten(entry)}' in the operator's deny list.", "deny")
        return None

    @property
    def has_deny_list(self) -> bool:
        return bool(self._denied)

    def _rules_for(self, program: str) -> list[tuple[CommandRule, Finding]]:
        rules = (*self._built_in_rules.values(), *self._operator_rules)
        return [it for it in rules if it[0].programs and it[0].programs.fullmatch(program)]


def _glob(pattern: str, flags: int) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern), flags)
