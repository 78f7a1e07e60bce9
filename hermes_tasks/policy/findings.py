"""Why a call may not simply run."""

import hashlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from hermes_tasks.common.payload import Payload

Decision = Literal["allow", "ask", "propose", "block"]
_BY_SEVERITY: list[Decision] = ["allow", "ask", "propose", "block"]


class Finding(NamedTuple):
    decision: Decision
    reason: str = ""
    rule: str = ""
    """What a grant is for."""
    is_built_in: bool = False
    """Then `approvals.mode` says who is asked, if anyone is. The operator's own always go to a person."""


ALLOWED = Finding("allow")


def most_severe(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda it: _BY_SEVERITY.index(it.decision), default=ALLOWED)


def digest(*texts: str | Payload) -> str:
    """For a rule whose grant is to cover one text and no other. The text may come in parts."""
    hashed = hashlib.sha256()
    for text in texts:
        for chunk in [text.encode(errors="replace")] if isinstance(text, str) else text.chunks():
            hashed.update(chunk)
    return hashed.hexdigest()[:32]
