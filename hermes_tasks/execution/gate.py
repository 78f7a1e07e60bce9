"""The one gate. Every call, top-level or nested, takes these steps and no others."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.execution.approvals import ApprovalWaiter
from hermes_tasks.execution.call_state import NO_WAY_AROUND, CallState
from hermes_tasks.execution.observer import CallObserver
from hermes_tasks.execution.proposals import Binding, Proposals
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.execution.sanitize import parsed_for_hooks, sanitize_result
from hermes_tasks.execution.tool_resolver import ToolResolver
from hermes_tasks.execution.validation import Examined, Expected, examine
from hermes_tasks.model.arguments import encode_arguments
from hermes_tasks.model.reasons import tool_changed_error
from hermes_tasks.model.result import CallFailedError, Receipt, Result
from hermes_tasks.monitoring.logs import CallLogContext, call_log
from hermes_tasks.policy import descriptions
from hermes_tasks.policy.calls import AcceptedCall, ToolCall
from hermes_tasks.policy.findings import Finding, most_severe
from hermes_tasks.policy.review import PolicyContext
from hermes_tasks.policy.scope import get_allowed_tools
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.process import get_process_input
from hermes_tasks.toolsets.names import BASIC_TOOLSETS, RESERVED_TOOL_NAMES

_IN_THE_ENVIRONMENT = frozenset((*BASIC_TOOLSETS["terminal"], *BASIC_TOOLSETS["file"]))
logger = logging.getLogger(__name__)


class Gate:
    """One serves a top-level call and all that are nested in it."""

    def __init__(
        self,
        claimed: ClaimedCall,
        config: SessionConfig,
        current_config: Callable[[str], SessionConfig],
        resolver: ToolResolver,
        recorder: CallRecorder,
        asker: ApprovalWaiter,
        observer: CallObserver,
        proposals: Proposals,
    ) -> None:
        self._claimed = claimed
        self._config = config
        self._current_config = current_config
        self._resolver = resolver
        self._recorder = recorder
        self._asker = asker
        self._observer = observer
        self._proposals = proposals
        self._receipts: list[Receipt] = []

    def run(
        self, context: ToolContext, name: str, arguments: str | Payload | Callable[[], Payload]
    ) -> Result:
        facts = {"id": context.id, "tool": shorten(context.mask(name)), "summary": "", "decision": "deny"}
        state = CallState(
            context, name, arguments, {**facts, "backend": context.profile.terminal.backend}, self._config
        )
        with CallLogContext(context.id):
            self._log("A call has started.", state)
            result = self._conclude(state, self._result_of(state))
            seconds, code = time.monotonic() - state.began, result.error and result.error.code
            self._observer.ended(context, state.tool, result, seconds)
            self._log("A call has ended.", state, status=result.status, code=code, duration=round(seconds, 6))
        return result

    def _log(self, message: str, state: CallState, **more: object) -> None:
        if call_log.isEnabledFor(logging.INFO):
            caller = {"profile": self._claimed.profile, "session": self._claimed.caller}
            facts = {name: state.facts[name] for name in ("tool", "backend")}
            call_log.info(message, extra={"facts": caller | facts | more})

    def _result_of(self, state: CallState) -> Result:
        context = state.context
        try:
            result = self._pass(state)
        except CallFailedError as error:
            result = state.failure(error)
        except Exception as error:
            result = state.failure(unexpected(context.id, error))
        # A program is to parse what a deferred tool gives, and no model reads it.
        is_whole, is_exact = context.nested and state.name not in RESERVED_TOOL_NAMES, _is_exact(state)
        result = sanitize_result(result, context, is_whole=is_whole, is_exact=is_exact)
        if state.ran and self._config.policy.hooks.has_post_call:
            shown = sanitize_result(result, context) if is_exact else result  # a hook may log what it sees
            try:
                self._show_to_hooks(state.ran, shown, context.cancel_scope.root_session)
            except CallFailedError as error:
                result = sanitize_result(state.failure(error), context)
        return result

    def _show_to_hooks(self, ran: AcceptedCall, result: Result, owner: str) -> None:
        with parsed_for_hooks(result, owner) as whole:
            if reason := self._config.policy.hooks.run_post_call(ran, whole, owner):
                message = f"The call ran, but its result is withheld. {reason}"
                raise CallFailedError("blocked", message, started=True)

    def _pass(self, state: CallState) -> Result:
        context, claimed = state.context, self._claimed
        try:
            tool, asked = self._accept(state)
        finally:  # only now is it known which tool it is, if any
            if not context.nested:
                self._observer.started(context, state.tool, claimed.waited_seconds)
        findings = self._review(state, asked, state.config)
        if self._is_applying(context):
            findings = self._beyond_the_proposal(state, tool, findings)
        state.facts["decision"] = decision = most_severe(findings).decision
        if self._is_applying(context) and not findings:
            state.facts |= {"decision": "approve", "approver": f"proposal:{claimed.proposal}"}
        self._recorder.note({**state.facts}, at_once=not context.cancel_scope.reason)
        if decision == "propose":
            shown = state.show(tool, asked, findings)
            binding = Binding(identity=tool.identity, cwd=state.cwd, rules=[it.rule for it in findings])
            return self._proposals.add(asked, shown, binding)
        if decision == "ask":
            show, asked_at = partial(state.show, tool, asked, findings, can_grant=True), time.monotonic()
            is_whole = partial(asked.apply, descriptions.is_shown_whole, context.cancel_scope)
            request = partial(state.request, asked, findings)
            answer = self._asker.ask(context, findings, show, request, is_whole=is_whole)
            self._observer.answered(context, answer.choice, time.monotonic() - asked_at)
            state.heed(answer, findings)
            tool = self._check_again(state, tool, asked, findings, self._current_config(answer.selections))
        context.cancel_scope.raise_if_cancelled()
        state.ran = asked
        arguments = {"json": asked.encoded()} if tool.takes_json else dict(asked.call.arguments)
        arguments |= {name: asked.payload(name) for name in tool.payload_parameters if name in arguments}
        value = tool.run(
            replace(context, mask=context.mask.for_program()) if _is_exact(state) else context, arguments
        )
        if tool.origin.kind == "plugin" and not self._same(
            state, tool, self._current_config(claimed.session.selections)
        ):
            raise tool_changed_error(started=True)
        return Result(status="ok", value=value)

    def _accept(self, state: CallState) -> tuple[Tool[ToolContext], AcceptedCall]:
        """A call that is out of scope is audited with what it asked for, and told nothing of the tool."""
        context = state.context
        if (
            state.name not in RESERVED_TOOL_NAMES
        ):  # a source is looked up as it is now, even from a long program
            state.config = self._current_config(self._claimed.session.selections)
            context.mask.add(state.config.settings.secrets)
        try:
            state.tool = tool = self._tool_for(state, state.config)
        except CallFailedError:
            with suppress(CallFailedError):
                _examine(state, None)
            raise
        found = _examine(state, tool)
        state.name = state.facts["tool"] = tool.name  # `run_code` has another way to spell it
        try:
            if found.refusal:
                code, message, details = found.refusal
                raise CallFailedError(code, message, **details)
            arguments = tool.schema.accept(found.checked, partial(tool.validate, context))
        except CallFailedError as error:
            if tool.is_deferred or state.via_tool_call or context.made_by == "javascript":
                error.message += f" See its declaration: tool_describe with the name '{tool.name}'."
            raise
        if tool.name == "tool_call":
            state.name, state.via_tool_call, state.tool = arguments["name"].strip(), True, None
            state.facts["tool"] = shorten(context.mask(state.name))
            state.arguments = found.payloads.get("arguments") or encode_arguments(arguments["arguments"])
            del found
            return self._accept(state)
        claimed = self._claimed
        parent = claimed.id if context.nested else None
        asked = ToolCall(claimed.profile, claimed.caller, context.id, parent, tool.name, arguments)
        return tool, AcceptedCall(asked, found.may_hold_mask, found.as_json, found.payloads)

    def _tool_for(self, state: CallState, config: SessionConfig) -> Tool[ToolContext]:
        allowed = get_allowed_tools(config.scope, state.context.made_by, via_tool_call=state.via_tool_call)
        if self._is_applying(state.context) and "." in (
            self._claimed.proposal or ""
        ):  # a program proposed it
            allowed = allowed._replace(built_in=(*allowed.built_in, *config.scope.helpers))
        return self._resolver.tool(state.context, state.name, config, allowed)

    def _same(
        self, state: CallState, tool: Tool[ToolContext], now: SessionConfig
    ) -> Tool[ToolContext] | None:
        """The tool as its source has it now, unless it has changed or gone."""
        try:
            found = self._tool_for(state, now)
        except CallFailedError:
            if not tool.is_deferred:
                raise
            return None
        return found if found.identity == tool.identity else None

    def _review(self, state: CallState, asked: AcceptedCall, config: SessionConfig) -> list[Finding]:
        context, tool = state.context, state.tool
        policy_context = PolicyContext(
            config.scope.plan_mode,
            context.cancel_scope,
            state.directory,
            partial(get_process_input, context),
            f"{tool.origin.name}:{tool.identity}" if tool and tool.origin.kind == "plugin" else None,
            state.via_tool_call,
            mask=context.mask,
        )
        findings = config.policy.review(asked, policy_context)
        if (worst := most_severe(findings)).decision == "block":
            state.facts["decision"] = "deny"
            advice = f" No approval can allow it. {NO_WAY_AROUND}" if worst.rule else ""
            raise CallFailedError("blocked", f"The call is blocked. {worst.reason}{advice}", started=False)
        return findings

    def _check_again(
        self,
        state: CallState,
        tool: Tool[ToolContext],
        asked: AcceptedCall,
        approved: list[Finding],
        now: SessionConfig,
    ) -> Tool[ToolContext]:
        """A person takes long enough for the tool, scope, rules, backend or directory to change."""
        then, cwd = state.config, state.cwd
        has_same_rules = now.policy is then.policy and now.scope.plan_mode == then.scope.plan_mode
        if not (
            (same := self._same(state, tool, now))
            and (state.context.nested or now.settings.fingerprint == then.settings.fingerprint)
            and (has_same_rules or set(self._review(state, asked, now)) <= set(approved))
            and (not cwd or state.directory() == cwd)
        ):
            raise tool_changed_error(started=False)
        return same

    def _beyond_the_proposal(
        self, state: CallState, tool: Tool[ToolContext], findings: list[Finding]
    ) -> list[Finding]:
        """Applying it approves what was proposed. Whatever has been found since is asked about."""
        binding = Binding.model_validate_json(self._claimed.binding or "{}")
        if tool.identity != binding.identity:
            raise tool_changed_error(started=False)
        if binding.cwd and state.directory() != binding.cwd:
            message = f"It was proposed in {shorten(binding.cwd, 500)}. Go back there, and apply it again."
            raise CallFailedError("tool_unavailable", message, started=False)
        return [it for it in findings if it.decision == "ask" and it.rule not in binding.rules]

    def _is_applying(self, context: ToolContext) -> bool:
        return self._claimed.proposal is not None and not context.nested

    def _conclude(self, state: CallState, result: Result) -> Result:
        facts = state.facts
        if result.status == "denied":  # the guest may have refused a path
            facts["decision"] = "deny"
        if not state.context.nested:
            self._recorder.ending = facts
            receipts = sorted(self._receipts, key=lambda it: int(it.id.rpartition(".")[2]))
            return self._proposals.attach(
                result.model_copy(update={"calls": receipts}) if receipts else result, state.context
            )
        facts |= {"status": result.status, "duration": round(time.monotonic() - state.began, 6)}
        self._receipts.append(Receipt.model_validate(facts))
        self._recorder.note({**facts, "code": result.error.code if result.error else ""}, at_once=False)
        return result


def _examine(state: CallState, tool: Tool[ToolContext] | None) -> Examined:
    """Also notes the call's summary, and lets go of the arguments as they came."""
    text = state.arguments() if callable(state.arguments) else state.arguments
    payloads = () if tool is None else ("arguments",) if tool.name == "tool_call" else tool.payload_parameters
    expected = Expected(
        tool.schema if tool else None, payloads, state.name in RESERVED_TOOL_NAMES, state.context.mask
    )
    found = examine(text, expected, state.context.cancel_scope)
    state.facts["summary"], state.arguments = found.summary, ""
    return found


def _is_exact(state: CallState) -> bool:
    """A program gets what comes from its own environment unmasked, because it may write that back."""
    return state.context.nested and state.ran is not None and state.ran.call.tool in _IN_THE_ENVIRONMENT


def unexpected(call_id: str, error: Exception) -> CallFailedError:
    logger.error("Call %s failed unexpectedly", call_id, exc_info=error)
    # Its text stays in the log, since it may hold something of the worker's.
    return CallFailedError("tool_failed", f"The worker failed with {type(error).__name__}. Its log has more.")
