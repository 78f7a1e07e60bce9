"""The gate: the steps that every tool call takes, whether a gateway or a program made it.

1. Resolve the tool's name within the session's scope.
2. Validate the arguments against the tool's schema.
3. Apply the policy, including the operator's hooks, and record its decision in the audit.
4. If the decision is `propose`, stop here. If it is `ask`, wait for approval and check that nothing changed.
5. Run the tool.
6. Sanitize the result: bound its size and mask its secrets.
7. Show the result to the operator's hooks, which may withhold it.
8. Record the call's end in the audit.

A top-level call that needs a person leaves its worker at step 4. After the answer it starts again at step 1,
and skips step 3 unless the rules have changed. A call whose tool an earlier worker has started skips steps 3
and 4, and its tool attaches to what the guest is running.

A failure in steps 1 to 5 becomes a result, which takes the remaining steps like any other.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.common.text import shorten
from hermes_tasks.execution.approvals import Approval, ApprovalWaiter
from hermes_tasks.execution.call_state import CallState, unique_reasons
from hermes_tasks.execution.checkpoints import NestedCallLog
from hermes_tasks.execution.proposals import ProposalBinding, ProposalBuffer
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.execution.sanitize import parse_for_hooks, sanitize_result
from hermes_tasks.execution.tool_resolver import ToolResolver
from hermes_tasks.model.arguments import encode_arguments
from hermes_tasks.model.reasons import MOVED_REASONS, NO_WAY_AROUND, tool_changed_error, unknown_outcome_error
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.monitoring.logs import CallLogContext, call_log
from hermes_tasks.monitoring.observer import CallObserver
from hermes_tasks.policy.calls import AcceptedCall, ToolCall
from hermes_tasks.policy.findings import Finding, most_severe
from hermes_tasks.policy.review import PolicyContext
from hermes_tasks.policy.scope import get_allowed_tools
from hermes_tasks.store.audit import AuditEntry
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.tools.context import RawArguments, ToolContext
from hermes_tasks.tools.process import get_process_input
from hermes_tasks.toolsets.names import ENVIRONMENT_TOOLS, RESERVED_TOOL_NAMES

logger = logging.getLogger(__name__)


class Gate:
    """Takes a top-level call, and each call that is nested in it, through the steps above.

    Nested calls run in several threads at once, so whatever concerns a single call is in its `CallState`.
    """

    def __init__(
        self,
        *,
        claimed: ClaimedCall,
        config: SessionConfig,
        load_config: Callable[[str], SessionConfig],
        resolver: ToolResolver,
        recorder: CallRecorder,
        approvals: ApprovalWaiter,
        observer: CallObserver,
        proposals: ProposalBuffer,
        nested_log: NestedCallLog,
        inherited_entries: Mapping[str, AuditEntry],
    ) -> None:
        """`config` is from the call's start. `load_config` returns the current one, for a choice of tools."""
        self._claimed = claimed
        self._config = config
        self._load_config = load_config
        self._resolver = resolver
        self._recorder = recorder
        self._approvals = approvals
        self._observer = observer
        self._proposals = proposals
        self._nested_log = nested_log
        self._inherited_entries = inherited_entries
        self._label = None if claimed.operation == "tool" else claimed.tool
        """The audit's name for an operation, such as `exec`, that passes the gate in a tool's place."""

    def run(self, context: ToolContext, name: str, arguments: RawArguments) -> Result:
        """Take one call of the tool `name` through all the steps, and return its result."""
        state = CallState(context, name, arguments, self._config)
        state.audit_entry["tool"] = self._label or state.audit_entry["tool"]
        with CallLogContext(context.id):
            if self._claimed.resumption and not context.nested:
                state.add_elapsed(self._claimed.resumption.elapsed_seconds)
                context.notices.extend(self._claimed.resumption.notices)
            elif context.id not in self._inherited_entries:
                self._log("A call has started.", state)
            try:
                result = self._check_and_run(state)  # steps 1 to 5
            except CallFailedError as error:
                result = state.failure_result(error)
            except Exception as error:
                result = state.failure_result(log_unexpected(context.id, error))
            if (
                context.cancel_scope.reason in MOVED_REASONS
            ):  # its result will come from Redis or another worker
                return result
            if context.executions.has_unattached(context.id):
                result = state.failure_result(unknown_outcome_error())
            result = self._sanitize(state, result)  # 6
            result = self._run_post_call_hooks(state, result)  # 7
            result = self._record_end(state, result)  # 8
            self._report_end(state, result)
        return result

    def _check_and_run(self, state: CallState) -> Result:
        if self._claimed.takeover and self._has_begun_elsewhere(state):
            return self._continue(state)
        try:
            tool, accepted = self._accept(state)  # 1 and 2
        except CallFailedError:
            # A denial comes first. A deferred tool that was approved and is no longer accepted has changed.
            approval = self._approvals.rejoin(state)
            if approval and approval.binding and approval.binding.identity:
                raise tool_changed_error(started=False) from None
            raise
        finally:  # only now is it known which tool this is, if any
            if not (state.context.nested or self._claimed.resumption or self._claimed.takeover):
                self._observer.started(state.context, state.tool, self._claimed.waited_seconds)
        if approval := self._approvals.rejoin(state):
            return self._run_tool(state, self._check_binding(state, tool, accepted, approval), accepted)
        findings = state.findings = self._apply_policy(state, accepted, state.config)  # 3
        if self._applies_proposal(state):
            findings = self._check_proposal(state, tool, findings)
        decision = self._record_decision(state, findings)
        if decision == "propose":  # 4
            return self._propose(state, tool, accepted, findings)
        if decision == "ask":
            approval = self._approvals.ask(state, tool, accepted, findings)
            tool = self._check_binding(state, tool, accepted, approval)
        return self._run_tool(state, tool, accepted)  # 5

    def _has_begun_elsewhere(self, state: CallState) -> bool:
        """Return whether an earlier worker has started the tool, or may have."""
        context = state.context
        if context.executions.is_inherited(context.id):
            return True
        # For a tool that acts through the guest, having no execution there proves that it has done nothing.
        runs_in_worker = context.nested and state.name not in ENVIRONMENT_TOOLS
        return runs_in_worker and context.nested_calls.may_have_started(context.id)

    def _continue(self, state: CallState) -> Result:
        """Continue a call that has passed the policy on an earlier worker, if its work is in the guest."""
        state.audit_entry |= {"decision": "allow", **self._inherited_entries.get(state.context.id, {})}
        if state.context.nested and state.name not in ENVIRONMENT_TOOLS:
            raise unknown_outcome_error()
        return self._run_tool(state, *self._accept(state))

    # Steps 1 and 2: resolve and validate

    def _accept(self, state: CallState) -> tuple[Tool[ToolContext], AcceptedCall]:
        """Return the tool and the validated call. For `tool_call`, return those of the tool that it names."""
        tool = self._resolve(state)
        accepted = self._validate(state, tool)
        if tool.name != "tool_call":
            return tool, accepted
        given = accepted.call.arguments
        arguments = accepted.payloads.get("arguments") or encode_arguments(given["arguments"])
        state.redirect(given["name"].strip(), arguments)
        del accepted, arguments  # they may be large, and are not needed again
        return self._accept(state)

    def _resolve(self, state: CallState) -> Tool[ToolContext]:
        if state.name not in RESERVED_TOOL_NAMES:
            # A deferred tool follows the current configuration, even if a long-running program calls it.
            state.config = self._load_config(self._claimed.session.selections)
            state.context.mask.add(state.config.settings.secrets)
        try:
            state.tool = self._find_tool(state, state.config)
        except CallFailedError:
            # The audit still gets a summary of the arguments, but the caller learns nothing about them.
            with suppress(CallFailedError):
                state.parse_arguments()
            raise
        return state.tool

    def _find_tool(self, state: CallState, config: SessionConfig) -> Tool[ToolContext]:
        allowed = get_allowed_tools(config.scope, state.context.made_by, via_tool_call=state.via_tool_call)
        # A nested call's id has a dot. If a program proposed this call, it may use that program's tools.
        if self._applies_proposal(state) and "." in (self._claimed.proposal or ""):
            allowed = allowed._replace(built_in=(*allowed.built_in, *config.scope.helpers))
        return self._resolver.resolve(state.context, state.name, config, allowed)

    def _validate(self, state: CallState, tool: Tool[ToolContext]) -> AcceptedCall:
        context, claimed = state.context, self._claimed
        parsed = state.parse_arguments()
        state.name = tool.name  # `run_code` can spell a name in another way
        state.audit_entry["tool"] = self._label or tool.name
        try:
            parsed.raise_if_refused()
            # A profile's limits may have been lowered since an inherited call was accepted.
            is_inherited = context.executions.is_inherited(context.id)
            validate = (lambda _: iter(())) if is_inherited else partial(tool.validate, context)
            arguments = tool.schema.accept(parsed.checked, validate)
        except CallFailedError as error:
            if tool.is_deferred or state.via_tool_call or context.made_by == "javascript":
                error.message += f" See its declaration: tool_describe with the name '{tool.name}'."
            raise
        parent_id = claimed.id if context.nested else None
        call = ToolCall(claimed.profile, claimed.caller, context.id, parent_id, tool.name, arguments)
        return AcceptedCall(call, parsed.may_hold_mask, parsed.as_json, parsed.payloads)

    # Step 3: the policy

    def _apply_policy(self, state: CallState, accepted: AcceptedCall, config: SessionConfig) -> list[Finding]:
        """Return the policy's findings. Raise `CallFailedError` if one of them blocks the call."""
        context, tool = state.context, state.tool
        policy_context = PolicyContext(
            config.scope.plan_mode,
            context.cancel_scope,
            state.fetch_cwd,
            partial(get_process_input, context),
            f"{tool.origin.name}:{tool.identity}" if tool and tool.origin.kind == "plugin" else None,
            state.via_tool_call,
            mask=context.mask,
            peek_input=context.peek_input,
        )
        findings = config.policy.review(accepted, policy_context)
        worst = most_severe(findings)
        if worst.decision == "block":
            state.audit_entry["decision"] = "deny"
            advice = f" No approval can allow it. {NO_WAY_AROUND}" if worst.rule else ""
            raise CallFailedError("blocked", f"The call is blocked. {worst.reason}{advice}", started=False)
        return findings

    def _applies_proposal(self, state: CallState) -> bool:
        return self._claimed.proposal is not None and not state.context.nested

    def _check_proposal(
        self, state: CallState, tool: Tool[ToolContext], findings: list[Finding]
    ) -> list[Finding]:
        """Check that a proposal still means what it did, and return the findings that are new since then.

        Applying a proposal approves the findings that it was shown with.
        """
        binding = ProposalBinding.decode(self._claimed.binding or "{}")
        if tool.identity != binding.identity:
            raise tool_changed_error(started=False)
        if binding.cwd and state.fetch_cwd() != binding.cwd:
            message = f"It was proposed in {shorten(binding.cwd, 500)}. Go back there, and apply it again."
            raise CallFailedError("tool_unavailable", message, started=False)
        return [it for it in findings if it.decision == "ask" and it.rule not in binding.rules]

    def _record_decision(self, state: CallState, findings: list[Finding]) -> str:
        decision = state.audit_entry["decision"] = most_severe(findings).decision
        if self._applies_proposal(state) and not findings:
            state.audit_entry |= {"decision": "approve", "approver": f"proposal:{self._claimed.proposal}"}
        # The entry must reach Redis before the tool runs. A cancelled call will not run, so it need not wait.
        self._recorder.record(state.audit_entry, at_once=not state.context.cancel_scope.reason)
        return decision

    # Step 4: propose, or ask for approval

    def _propose(
        self, state: CallState, tool: Tool[ToolContext], accepted: AcceptedCall, findings: list[Finding]
    ) -> Result:
        if self._label:  # applying it would run the tool, and nobody would be at the other end of a channel
            message = f"The call would have to be proposed, which {self._label} cannot be."
            raise CallFailedError("blocked", " ".join([message, *unique_reasons(findings)]), started=False)
        rendered = state.render(tool, accepted, findings)
        binding = ProposalBinding(identity=tool.identity, cwd=state.cwd, rules=[it.rule for it in findings])
        return self._proposals.add(accepted, rendered, binding)

    def _check_binding(
        self, state: CallState, tool: Tool[ToolContext], accepted: AcceptedCall, approval: Approval
    ) -> Tool[ToolContext]:
        """Return the tool as it is now. Raise `CallFailedError` if the approval no longer describes the call.

        While a person decides, the tool, the scope, the rules, the backend or the directory can change.
        """
        if (binding := approval.binding) is None:
            return tool
        now = self._load_config(approval.selections)
        current_tool = self._find_same_tool(state, tool, now)
        if current_tool is None or not binding.matches(state, current_tool, accepted, now):
            raise tool_changed_error(started=False)
        binding.check_environment(state)
        if not binding.has_same_policy(now):
            for finding in self._apply_policy(state, accepted, now):
                is_approvable = finding.decision == "ask" or self._applies_proposal(state)
                if not (is_approvable and finding.rule in binding.rules):
                    raise tool_changed_error(started=False)
        return current_tool

    def _find_same_tool(
        self, state: CallState, tool: Tool[ToolContext], config: SessionConfig
    ) -> Tool[ToolContext] | None:
        """Look the tool up again. Return None if it has changed, or if its source no longer has it."""
        try:
            current = self._find_tool(state, config)
        except CallFailedError:
            if not tool.is_deferred:
                raise
            return None
        return current if current.identity == tool.identity else None

    # Step 5: the tool

    def _run_tool(self, state: CallState, tool: Tool[ToolContext], accepted: AcceptedCall) -> Result:
        context = state.context
        context.cancel_scope.raise_if_cancelled()
        state.ran = accepted
        arguments = {"json": accepted.encoded()} if tool.takes_json else dict(accepted.call.arguments)
        arguments |= {name: accepted.payload(name) for name in tool.payload_parameters if name in arguments}
        if state.returns_unmasked:
            context = replace(context, mask=context.mask.for_program())
        value = tool.run(context, arguments)
        if tool.origin.kind == "plugin":  # its code may have been replaced while it ran
            config = self._load_config(self._claimed.session.selections)
            if self._find_same_tool(state, tool, config) is None:
                raise tool_changed_error(started=True)
        return Result(status="ok", value=value)

    # Steps 6 to 8: the result

    def _sanitize(self, state: CallState, result: Result) -> Result:
        # A program parses a deferred tool's result and no model reads it, so its text is not truncated.
        keep_long_text = state.context.nested and state.name not in RESERVED_TOOL_NAMES
        return sanitize_result(
            result, state.context, keep_long_text=keep_long_text, keep_secrets=state.returns_unmasked
        )

    def _run_post_call_hooks(self, state: CallState, result: Result) -> Result:
        """Return the result, or a failure if a hook withholds it."""
        context, hooks = state.context, self._config.policy.hooks
        if not (state.ran and hooks.has_post_call):
            return result
        # A hook may log what it sees, so it never gets secrets.
        masked = sanitize_result(result, context) if state.returns_unmasked else result
        root_session = context.cancel_scope.root_session
        try:
            with parse_for_hooks(masked, root_session) as parsed:
                if reason := hooks.run_post_call(state.ran, parsed, root_session):
                    message = f"The call ran, but its result is withheld. {reason}"
                    raise CallFailedError("blocked", message, started=True)
        except CallFailedError as error:
            return sanitize_result(state.failure_result(error), context)
        return result

    def _record_end(self, state: CallState, result: Result) -> Result:
        """Audit the call's end. Add the nested calls' receipts and the proposals to a top-level result."""
        entry = state.audit_entry
        if result.status == "denied":  # the guest may have refused a path
            entry["decision"] = "deny"
        if state.context.nested:
            entry |= {"status": result.status, "duration": round(state.elapsed(), 6)}
            self._nested_log.add({**entry, "code": result.error.code if result.error else ""})
            return result
        self._recorder.final_audit_entry = entry
        if receipts := self._nested_log.receipts():
            result = result.model_copy(update={"calls": receipts})
        return self._proposals.attach(result, state.context)

    # Metrics and logs

    def _report_end(self, state: CallState, result: Result) -> None:
        seconds = state.elapsed()
        code = result.error.code if result.error else None
        self._observer.ended(state.context, state.tool, result, seconds)
        self._log("A call has ended.", state, status=result.status, code=code, duration=round(seconds, 6))

    def _log(self, message: str, state: CallState, **more: object) -> None:
        if call_log.isEnabledFor(logging.INFO):
            fields = {
                "profile": self._claimed.profile,
                "session": self._claimed.caller,
                "tool": state.audit_entry["tool"],
                "backend": state.audit_entry["backend"],
            }
            call_log.info(message, extra={"fields": fields | more})


def log_unexpected(call_id: str, error: Exception) -> CallFailedError:
    """Log an exception that no code expected, and return the error that the caller gets instead."""
    logger.error("Call %s failed unexpectedly", call_id, exc_info=error)
    # The exception's text may reveal something about the worker, so it stays in the log.
    return CallFailedError("tool_failed", f"The worker failed with {type(error).__name__}. Its log has more.")
