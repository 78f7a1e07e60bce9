"""One call on its way through the gate, and what a person or a model is told of it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool
from hermes_tasks.common.budget import reserve
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.replies import InfoReply
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.execution.sanitize import longest_text
from hermes_tasks.masking.secret_assignments import make_approval_finder
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.policy import descriptions
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.policy.findings import Finding
from hermes_tasks.store.approvals import ApprovalAnswer
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.toolsets.names import BASIC_TOOLSETS

NO_WAY_AROUND = "Do not try to get the same effect in another way."
_HEAP_PER_SHOWN_BYTE = 20


@dataclass
class CallState:
    """`facts` are for the audit."""

    context: ToolContext
    name: str
    arguments: str | Payload | Callable[[], Payload]
    """As JSON, or a function that fetches them."""
    facts: dict[str, Any]
    config: SessionConfig
    via_tool_call: bool = False
    """It came by `tool_call`, and `name` is now the target's."""
    tool: Tool[ToolContext] | None = None
    cwd: str = ""
    """The session's, if the call was judged or described by it."""
    ran: AcceptedCall | None = None
    began: float = field(default_factory=time.monotonic)

    def directory(self) -> str:
        self.cwd = self.context.request("info", {}, InfoReply).cwd
        return self.cwd

    def show(
        self,
        tool: Tool[ToolContext],
        asked: AcceptedCall,
        findings: list[Finding],
        *,
        can_grant: bool = False,
    ) -> Payload:
        """Returns what `wording.show` does. What is agreed to holds only in the directory that this names."""
        context, profile = self.context, self.context.profile
        if not self.cwd and _depends_on_directory(tool.name, asked.call.arguments):
            self.directory()
        where = (
            f"the {tool.origin}"
            if tool.is_deferred
            else descriptions.describe_location(profile.terminal, self.cwd)
        )
        rules = [it.rule for it in findings] if can_grant else []
        given = (tool.schema.defaults, _reasons(findings), where, context.mask, rules, longest_text(context))
        return asked.apply(descriptions.render_call, context.cancel_scope, *given, is_slow=True)

    @contextmanager
    def request(
        self, asked: AcceptedCall, findings: list[Finding], shown: Payload, expires: datetime
    ) -> Iterator[ApprovalRequest]:
        call, reasons = asked.call, _reasons(findings)
        mask = self.context.mask.also_masking(make_approval_finder(reasons))
        with reserve(_HEAP_PER_SHOWN_BYTE * shown.size, self.context.cancel_scope):
            yield ApprovalRequest(
                id=call.call_id,
                parent_id=call.parent_id,
                profile=call.profile,
                session=call.session,
                tool=call.tool,
                reasons=list(map(mask, reasons)),
                expires=expires,
                **json.loads(shown.read()),
            )

    def heed(self, answer: ApprovalAnswer, findings: list[Finding]) -> None:
        if answer.choice == "withdrawn":
            raise call_error(self.context.cancel_scope.reason or "requested", started=False)
        self.facts["approver"] = f"grant:{answer.approver}" if answer.choice == "granted" else answer.approver
        why = f"It needs approval: {' '.join(_reasons(findings))}"
        if answer.choice == "timeout":
            message = (
                f"Nobody answered the request for approval, so the call did not run. {why} {NO_WAY_AROUND}"
            )
            raise CallFailedError("approval_timeout", message, started=False)
        if answer.choice == "deny":
            message = f"Approval was denied, so the call did not run. {why} {NO_WAY_AROUND}"
            raise CallFailedError("approval_denied", message, started=False)
        self.facts["decision"] = "approve"

    def failure(self, error: CallFailedError) -> Result:
        result = error.result(self.tool.failure_value if self.tool else None)
        if self.tool and result.status == "denied":
            result.value.update(self.tool.denial_value)
        return result


def _reasons(findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(it.reason for it in findings))


def _depends_on_directory(tool: str, arguments: Arguments) -> bool:
    if tool in ("terminal", "execute_code"):
        return not arguments.get("workdir", "").startswith("/")
    is_anchored = not arguments.get("patch") and str(arguments.get("path")).startswith(("/", "~"))
    return tool in BASIC_TOOLSETS["file"] and not is_anchored
