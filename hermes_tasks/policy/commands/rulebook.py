"""The rules that hold in one profile: the built-in ones, the operator's, and the allowlist."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache

from hermes_tasks.common.text import shorten
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import CommandRule
from hermes_tasks.policy.commands.table import built_in
from hermes_tasks.policy.findings import Finding

NOT_UNDERSTOOD = ("unparsed", "unresolved", "too_deep")


class Rulebook:
    def __init__(self, profile: Profile, for_this_worker: Mapping[str, CommandRule]) -> None:
        approvals = profile.approvals
        self._listed = {entry.lower().replace(" ", "_") for entry in profile.command_allowlist}
        self._allowed = [_glob(entry, 0) for entry in profile.command_allowlist]
        self._denied = {entry: _glob(entry, re.IGNORECASE) for entry in approvals.deny if entry}
        self._theirs = [
            (rule, Finding(rule.decision, rule.reason, f"rule:{name}"))
            for name, rule in approvals.rules.items()
            if rule.decision == "block" or not self.lists(name.lower())
        ]
        self._for_this_worker = for_this_worker
        self._is_isolated, self._is_off = profile.terminal.is_isolated, approvals.mode == "off"
        self.rules_for = lru_cache(512)(self._rules_for)
        self.has_operators_rules = bool(self._theirs or self._denied)
        self.is_empty = self._is_isolated and not self.has_operators_rules

    @cached_property
    def _ours(self) -> dict[str, tuple[CommandRule, Finding]]:
        """Read when first needed, which for most programs is never."""
        ours = {} if self._is_isolated else {**built_in().rules, **self._for_this_worker}
        return {
            name: (rule, Finding(rule.decision, rule.reason, name, is_built_in=True))
            for name, rule in ours.items()
            if name not in NOT_UNDERSTOOD
            and (rule.decision == "block" or not (self._is_off or self.lists(name)))
        }

    def _not_understood(self, name: str) -> Finding | None:
        """Such text may break any rule, so even `off` asks if the operator has one."""
        is_operators, rule = self.has_operators_rules, built_in().rules[name]
        rules = (*self._ours.values(), *self._theirs)
        can_block = self._denied or any(it.decision == "block" for it, _ in rules)
        finding = Finding(rule.decision if can_block else "ask", rule.reason, name, not is_operators)
        is_waived = self.lists(name) or (self._is_off and not is_operators)
        return finding if finding.decision == "block" or not is_waived else None

    def finding(self, rule: str) -> Finding | None:
        if rule in NOT_UNDERSTOOD:
            return self._not_understood(rule)
        return self._ours[rule][1] if rule in self._ours else None

    def lists(self, rule: str) -> bool:
        return rule in self._listed

    def allows(self, spellings: Iterable[str]) -> bool:
        return any(allowed.match(it) for it in spellings if it for allowed in self._allowed)

    def denial(self, spellings: list[str]) -> Finding | None:
        for entry, denied in self._denied.items():
            if any(map(denied.match, spellings)):
                return Finding("block", f"It matches '{shorten(entry)}' in the operator's deny list.", "deny")
        return None

    @property
    def denies(self) -> bool:
        return bool(self._denied)

    def _rules_for(self, program: str) -> list[tuple[CommandRule, Finding]]:
        rules = (*self._ours.values(), *self._theirs)
        return [it for it in rules if it[0].programs and it[0].programs.fullmatch(program)]


def _glob(pattern: str, flags: int) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern), flags)
