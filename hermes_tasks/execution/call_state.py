"""The state of one tool call as it passes through the gate."""

import time
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.environments.replies import InfoReply
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.execution.sanitize import max_text_chars
from hermes_tasks.execution.validation import ArgumentSpec, ParsedArguments, parse_arguments
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.policy import descriptions
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.policy.findings import Finding
from hermes_tasks.tools.context import RawArguments, ToolContext
from hermes_tasks.toolsets.names import BASIC_TOOLSETS, ENVIRONMENT_TOOLS, RESERVED_TOOL_NAMES


class CallState:
    """What the gate's steps have found out about one call so far."""

    def __init__(
        self, context: ToolContext, name: str, arguments: RawArguments, config: SessionConfig
    ) -> None:
        self.context = context
        self.name = name
        self.config = config
        self.audit_entry: dict[str, Any] = {
            "id": context.id,
            "tool": shorten(context.mask(name)),
            "summary": "",
            "decision": "deny",  # until the policy has decided
            "backend": context.profile.terminal.backend,
        }
        self.via_tool_call = False
        """Whether the call came through `tool_call`. `name` is then that of the tool that it names."""
        self.tool: Tool[ToolContext] | None = None
        """Set once the name is resolved."""
        self.cwd = ""
        """The session's working directory, if the policy or the call's description depended on it."""
        self.findings: list[Finding] = []
        """What the policy found, including what applying a proposal has approved."""
        self.ran: AcceptedCall | None = None
        """Set when the tool starts."""
        self._arguments = arguments
        self._started_at = time.monotonic()

    @property
    def returns_unmasked(self) -> bool:
        """Whether the result goes from the environment to a program, which may write it back to a file."""
        return self.context.nested and self.ran is not None and self.ran.call.tool in ENVIRONMENT_TOOLS

    def elapsed(self) -> float:
        return time.monotonic() - self._started_at

    def add_elapsed(self, seconds: float) -> None:
        """Count the time that has passed since an earlier claim of the call."""
        self._started_at -= seconds

    def redirect(self, name: str, arguments: str | Payload) -> None:
        """Turn a call of `tool_call` into a call of the tool that it names."""
        self.name = name
        self.audit_entry["tool"] = shorten(self.context.mask(name))
        self.via_tool_call = True
        self.tool = None
        self._arguments = arguments

    def parse_arguments(self) -> ParsedArguments:
        """Parse the arguments, check them if the tool is known, and put their summary in the audit entry.

        This drops the raw arguments, which may be large, so it can be called only once.
        """
        text = self._arguments() if callable(self._arguments) else self._arguments
        spec = ArgumentSpec(
            schema=self.tool.schema if self.tool else None,
            payload_parameters=_payload_parameters(self.tool),
            is_built_in=self.name in RESERVED_TOOL_NAMES,
            mask=self.context.mask,
        )
        parsed = parse_arguments(text, spec, self.context.cancel_scope)
        person = self.context.person
        self.audit_entry["summary"] = f"{person}: {parsed.summary}" if person else parsed.summary
        self._arguments = ""
        return parsed

    def fetch_cwd(self) -> str:
        """Ask the guest for the session's working directory, and keep it in `cwd`."""
        self.cwd = self.context.request("info", {}, InfoReply, is_repeatable=True).cwd
        return self.cwd

    def render(
        self,
        tool: Tool[ToolContext],
        accepted: AcceptedCall,
        findings: list[Finding],
        *,
        can_grant: bool = False,
    ) -> Payload:
        """Describe the call for whoever approves or applies it, as the JSON of `descriptions.render_call`.

        If the description names the working directory, the approval is valid only in that directory.
        """
        context = self.context
        if not self.cwd and _depends_on_cwd(tool.name, accepted.call.arguments):
            self.fetch_cwd()
        if tool.is_deferred:
            location = f"the {tool.origin}"
        else:
            location = descriptions.describe_location(context.profile.terminal, self.cwd)
        grantable_rules = [it.rule for it in findings] if can_grant else []
        return accepted.apply(
            descriptions.render_call,
            context.cancel_scope,
            tool.schema.defaults,
            unique_reasons(findings),
            location,
            context.mask,
            grantable_rules,
            max_text_chars(context),
            is_slow=True,
        )

    def failure_result(self, error: CallFailedError) -> Result:
        """Return the result for an error, with the value that the tool has for failures or denials."""
        result = error.result(self.tool.failure_value if self.tool else None)
        if self.tool and result.status == "denied":
            result.value.update(self.tool.denial_value)
        return result


def unique_reasons(findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(it.reason for it in findings))


def _payload_parameters(tool: Tool[ToolContext] | None) -> tuple[str, ...]:
    if tool is None:
        return ()
    return ("arguments",) if tool.name == "tool_call" else tuple(tool.payload_parameters)


def _depends_on_cwd(tool: str, arguments: Arguments) -> bool:
    if tool in ("terminal", "execute_code"):
        return not arguments.get("workdir", "").startswith("/")
    has_absolute_path = not arguments.get("patch") and str(arguments.get("path")).startswith(("/", "~"))
    return tool in BASIC_TOOLSETS["file"] and not has_absolute_path
