"""Findings: the reasons that the policy gives for not simply allowing a call."""

import hashlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from hermes_tasks.common.payload import Payload

Decision = Literal["allow", "ask", "propose", "block"]
_BY_SEVERITY: list[Decision] = ["allow", "ask", "propose", "block"]


class Finding(NamedTuple):
    """One check's decision on a call, with the reason that the model or the approver is told."""

    decision: Decision
    reason: str = ""
    rule: str = ""
    """The key of the rule that matched. A grant is stored under this key, and covers later matches."""
    is_built_in: bool = False
    """For a built-in rule, `approvals.mode` decides who is asked. Other findings always go to a person."""


ALLOWED = Finding("allow")


def most_severe(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda it: _BY_SEVERITY.index(it.decision), default=ALLOWED)


def digest(*texts: str | Payload) -> str:
    """Hash the concatenated texts. A rule key that ends in this hash limits a grant to that exact text."""
    hashed = hashlib.sha256()
    for text in texts:
        for chunk in [text.encode(errors="replace")] if isinstance(text, str) else text.chunks():
            hashed.update(chunk)
    return hashed.hexdigest()[:32]
