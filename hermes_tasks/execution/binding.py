"""Binds an approval to what the approver was shown, so that any worker can check it however much later."""

from pydantic import Field

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.common.text import shorten
from hermes_tasks.execution.call_state import CallState, unique_reasons
from hermes_tasks.execution.proposals import ProposalBinding
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.model.reasons import tool_changed_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.policy.findings import Finding, digest
from hermes_tasks.store.environments import Checkout
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.toolsets.names import BASIC_TOOLSETS

_SHELL_TOOLS = frozenset((*BASIC_TOOLSETS["terminal"], "execute_code"))


class _ShellStateReply(Message):
    cwd: str
    changes: str
    """A digest of what commands have done to the variables, functions and aliases. It is empty if nothing."""
    loads: int = Field(ge=0, lt=2**31)
    """How often a saved state has been loaded into the shell while it was in use, as by a restore."""
    workspace_is_empty: bool


class BoundEnvironment(Message):
    """The environment in which an approval was asked for, and what a replacement must share with it."""

    id: str
    shell_changes: str
    shell_loads: int = 0
    files_at: str | None
    """The place of the workspace, if that had any files."""


class ApprovalBinding(ProposalBinding):
    """What must be the same when an approved call runs. It is stored with the request."""

    call: str
    """A digest of the tool's name and the arguments."""
    fingerprint: str
    policy: str
    """A digest of what the policy's decision depends on. If it has changed, the call is reviewed again."""
    environment: BoundEnvironment | None = None
    reasons: str
    """Why the call needs approval, for the message of a denial."""

    def matches(
        self, state: CallState, tool: Tool[ToolContext], call: AcceptedCall, now: SessionConfig
    ) -> bool:
        """Return whether the tool, the arguments and the environment's settings are those approved."""
        # A nested call stays in its program's environment, whatever the settings are now.
        has_same_settings = state.context.nested or now.settings.fingerprint == self.fingerprint
        return has_same_settings and tool.identity == self.identity and _digest_call(call) == self.call

    def has_same_policy(self, now: SessionConfig) -> bool:
        return _digest_policy(now) == self.policy

    def check_environment(self, state: CallState) -> None:
        """Raise `CallFailedError` unless the call would run in the directory and on the files approved."""
        if self.environment and state.context.environment().record.id != self.environment.id:
            self._check_replacement(state, self.environment)
        elif self.environment:
            self._check_same_environment(state.context, self.environment)
        elif self.cwd and state.fetch_cwd() != self.cwd:
            raise tool_changed_error(started=False)

    def _check_same_environment(self, context: ToolContext, bound: BoundEnvironment) -> None:
        shell = context.request("shell_state", {"return_to": None}, _ShellStateReply, is_repeatable=True)
        if shell.loads != bound.shell_loads:
            message = (
                "The call was approved, but the session's files or variables were restored while it waited. "
                "Nothing was run. Check that the call is still right, and make it again."
            )
            raise CallFailedError("tool_unavailable", message, started=False)
        if self.cwd and shell.cwd != self.cwd:
            raise tool_changed_error(started=False)

    def _check_replacement(self, state: CallState, bound: BoundEnvironment) -> None:
        """Check that a new environment is as good as the one that has gone, and return to the directory."""
        context, record = state.context, state.context.environment().record
        return_to = None if bound.shell_changes else self.cwd
        shell = context.request("shell_state", {"return_to": return_to}, _ShellStateReply, is_repeatable=True)
        checkout = record.checkout or Checkout()
        has_files = checkout.has_restored_files or (record.persistent and record.place == bound.files_at)
        if bound.files_at and (
            shell.workspace_is_empty or not has_files or checkout.missing_since is not None
        ):
            difference = "does not have the same files"
        elif state.name in _SHELL_TOOLS and shell.changes != bound.shell_changes:
            difference = "does not have the same variables, functions and aliases"
        elif self.cwd and shell.cwd != self.cwd:
            difference = f"is not in {shorten(self.cwd, 500)}"
        else:
            return
        message = (
            "The call was approved, but its environment was restarted while it waited, and the new one "
            f"{difference}. Nothing was run. Set up what the call needs, and make it again."
        )
        raise CallFailedError("tool_unavailable", message, started=False)


def bind(
    state: CallState,
    tool: Tool[ToolContext],
    accepted: AcceptedCall,
    findings: list[Finding],
    *,
    has_environment: bool,
) -> ApprovalBinding:
    """Describe a call that has just been rendered. `has_environment` says whether its session had one."""
    uses_environment = tool.name in _SHELL_TOOLS or tool.name in BASIC_TOOLSETS["file"]
    # A nested call cannot outlive its program's environment.
    is_bound = not state.context.nested and (state.cwd or (uses_environment and has_environment))
    return ApprovalBinding(
        identity=tool.identity,
        cwd=state.cwd,
        rules=[it.rule for it in state.findings],
        call=_digest_call(accepted),
        fingerprint=state.config.settings.fingerprint,
        policy=_digest_policy(state.config),
        environment=_bind_environment(state.context, tool) if is_bound else None,
        reasons=state.context.mask(" ".join(unique_reasons(findings))),
    )


def _bind_environment(context: ToolContext, tool: Tool[ToolContext]) -> BoundEnvironment:
    shell = context.request("shell_state", {"return_to": None}, _ShellStateReply, is_repeatable=True)
    record = context.environment().record
    return BoundEnvironment(
        id=record.id,
        shell_changes=shorten(shell.changes, 100) if tool.name in _SHELL_TOOLS else "",
        shell_loads=shell.loads,
        files_at=None if shell.workspace_is_empty else record.place,
    )


def _digest_call(accepted: AcceptedCall) -> str:
    return digest(accepted.call.tool, " ", accepted.encoded())


def _digest_policy(config: SessionConfig) -> str:
    return digest(config.policy.digest, str(config.scope.plan_mode))
