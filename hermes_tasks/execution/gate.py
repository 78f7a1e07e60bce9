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
from hermes_tasks.environments.invocation import ToolContext
from hermes_tasks.execution.approvals import ApprovalWaiter
from hermes_tasks.execution.call_state import NO_WAY_AROUND, CallState
from hermes_tasks.execution.observer import Observer
from hermes_tasks.execution.proposals import Binding, Proposals
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.execution.sanitize import parsed_for_hooks, sanitize_result
from hermes_tasks.execution.tool_resolver import ToolResolver
from hermes_tasks.execution.validation import Examined, Expected, examine
from hermes_tasks.model.arguments import encode_arguments
from hermes_tasks.model.reasons import changed
from hermes_tasks.model.result import CallFailedError, Receipt, Result
from hermes_tasks.model.toolsets import BASIC_TOOLSETS, RESERVED
from hermes_tasks.monitoring.logs import AboutCall, call_log
from hermes_tasks.policy import descriptions
from hermes_tasks.policy.calls import AcceptedCall, ToolCall
from hermes_tasks.policy.findings import Finding, gravest
from hermes_tasks.policy.review import Situation
from hermes_tasks.policy.scope import reach
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.tools.process import input_of

_IN_THE_ENVIRONMENT = frozenset((*BASIC_TOOLSETS["terminal"], *BASIC_TOOLSETS["file"]))
logger = logging.getLogger(__name__)


class Gate:
    """One serves a top-level call and all that are nested in it."""

    def __init__(
        self,
        claimed: ClaimedCall,
        terms: SessionConfig,
        terms_now: Callable[[str], SessionConfig],
        finder: ToolResolver,
        journal: CallRecorder,
        asker: ApprovalWaiter,
        observer: Observer,
        proposals: Proposals,
    ) -> None:
        self._claimed = claimed
        self._terms = terms
        self._terms_now = terms_now
        self._finder = finder
        self._journal = journal
        self._asker = asker
        self._observer = observer
        self._proposals = proposals
        self._receipts: list[Receipt] = []

    def run(self, call: ToolContext, name: str, arguments: str | Payload | Callable[[], Payload]) -> Result:
        facts = {"id": call.id, "tool": shorten(call.mask(name)), "summary": "", "decision": "deny"}
        passage = CallState(
            call, name, arguments, {**facts, "backend": call.profile.terminal.backend}, self._terms
        )
        with AboutCall(call.id):
            self._log("A call has started.", passage)
            result = self._conclude(passage, self._result_of(passage))
            seconds, code = time.monotonic() - passage.began, result.error and result.error.code
            self._observer.ended(call, passage.tool, result, seconds)
            self._log(
                "A call has ended.", passage, status=result.status, code=code, duration=round(seconds, 6)
            )
        return result

    def _log(self, message: str, passage: CallState, **more: object) -> None:
        if call_log.isEnabledFor(logging.INFO):
            caller = {"profile": self._claimed.profile, "session": self._claimed.caller}
            facts = {name: passage.facts[name] for name in ("tool", "backend")}
            call_log.info(message, extra={"facts": caller | facts | more})

    def _result_of(self, passage: CallState) -> Result:
        call = passage.call
        try:
            result = self._pass(passage)
        except CallFailedError as error:
            result = passage.failure(error)
        except Exception as error:
            result = passage.failure(unexpected(call.id, error))
        # A program is to parse what a deferred tool gives, and no model reads it.
        is_whole, is_exact = call.nested and passage.name not in RESERVED, _is_exact(passage)
        result = sanitize_result(result, call, is_whole=is_whole, is_exact=is_exact)
        if passage.ran and self._terms.policy.hooks.see_results:
            shown = sanitize_result(result, call) if is_exact else result  # a hook may log what it sees
            try:
                self._show_to_hooks(passage.ran, shown, call.cancellation.owner)
            except CallFailedError as error:
                result = sanitize_result(passage.failure(error), call)
        return result

    def _show_to_hooks(self, ran: AcceptedCall, result: Result, owner: str) -> None:
        with parsed_for_hooks(result, owner) as whole:
            if reason := self._terms.policy.hooks.objection(ran, whole, owner):
                message = f"The call ran, but its result is withheld. {reason}"
                raise CallFailedError("blocked", message, started=True)

    def _pass(self, passage: CallState) -> Result:
        call, claimed = passage.call, self._claimed
        try:
            tool, asked = self._accept(passage)
        finally:  # only now is it known which tool it is, if any
            if not call.nested:
                self._observer.started(call, passage.tool, claimed.waited_seconds)
        findings = self._review(passage, asked, passage.terms)
        if self._is_applying(call):
            findings = self._beyond_the_proposal(passage, tool, findings)
        passage.facts["decision"] = decision = gravest(findings).decision
        if self._is_applying(call) and not findings:
            passage.facts |= {"decision": "approve", "approver": f"proposal:{claimed.proposal}"}
        self._journal.note({**passage.facts}, at_once=not call.cancellation.reason)
        if decision == "propose":
            shown = passage.show(tool, asked, findings)
            binding = Binding(identity=tool.identity, cwd=passage.cwd, rules=[it.rule for it in findings])
            return self._proposals.add(asked, shown, binding)
        if decision == "ask":
            show, asked_at = partial(passage.show, tool, asked, findings, can_grant=True), time.monotonic()
            is_whole = partial(asked.apply, descriptions.is_shown_whole, call.cancellation)
            request = partial(passage.request, asked, findings)
            answer = self._asker.ask(call, findings, show, request, is_whole=is_whole)
            self._observer.answered(call, answer.choice, time.monotonic() - asked_at)
            passage.heed(answer, findings)
            tool = self._check_again(passage, tool, asked, findings, self._terms_now(answer.selections))
        call.cancellation.check()
        passage.ran = asked
        arguments = {"json": asked.encoded()} if tool.takes_json else dict(asked.call.arguments)
        arguments |= {name: asked.payload(name) for name in tool.payloads if name in arguments}
        value = tool.run(
            replace(call, mask=call.mask.for_program()) if _is_exact(passage) else call, arguments
        )
        if tool.origin.kind == "plugin" and not self._same(
            passage, tool, self._terms_now(claimed.session.selections)
        ):
            raise changed(started=True)
        return Result(status="ok", value=value)

    def _accept(self, passage: CallState) -> tuple[Tool[ToolContext], AcceptedCall]:
        """A call that is out of scope is audited with what it asked for, and told nothing of the tool."""
        call = passage.call
        if passage.name not in RESERVED:  # a source is looked up as it is now, even from a long program
            passage.terms = self._terms_now(self._claimed.session.selections)
            call.mask.add(passage.terms.settings.secrets)
        try:
            passage.tool = tool = self._tool_for(passage, passage.terms)
        except CallFailedError:
            with suppress(CallFailedError):
                _examine(passage, None)
            raise
        found = _examine(passage, tool)
        passage.name = passage.facts["tool"] = tool.name  # `run_code` has another way to spell it
        try:
            if found.refusal:
                code, message, details = found.refusal
                raise CallFailedError(code, message, **details)
            arguments = tool.schema.accept(found.checked, partial(tool.rules, call))
        except CallFailedError as error:
            if tool.is_deferred or passage.is_bridged or call.made_by == "javascript":
                error.message += f" See its declaration: tool_describe with the name '{tool.name}'."
            raise
        if tool.name == "tool_call":
            passage.name, passage.is_bridged, passage.tool = arguments["name"].strip(), True, None
            passage.facts["tool"] = shorten(call.mask(passage.name))
            passage.arguments = found.payloads.get("arguments") or encode_arguments(arguments["arguments"])
            del found
            return self._accept(passage)
        claimed = self._claimed
        parent = claimed.id if call.nested else None
        asked = ToolCall(claimed.profile, claimed.caller, call.id, parent, tool.name, arguments)
        return tool, AcceptedCall(asked, found.may_hold_mask, found.as_json, found.payloads)

    def _tool_for(self, passage: CallState, terms: SessionConfig) -> Tool[ToolContext]:
        allowed = reach(terms.scope, passage.call.made_by, is_bridged=passage.is_bridged)
        if self._is_applying(passage.call) and "." in (self._claimed.proposal or ""):  # a program proposed it
            allowed = allowed._replace(built_in=(*allowed.built_in, *terms.scope.helpers))
        return self._finder.tool(passage.call, passage.name, terms, allowed)

    def _same(
        self, passage: CallState, tool: Tool[ToolContext], now: SessionConfig
    ) -> Tool[ToolContext] | None:
        """The tool as its source has it now, unless it has changed or gone."""
        try:
            found = self._tool_for(passage, now)
        except CallFailedError:
            if not tool.is_deferred:
                raise
            return None
        return found if found.identity == tool.identity else None

    def _review(self, passage: CallState, asked: AcceptedCall, terms: SessionConfig) -> list[Finding]:
        call, tool = passage.call, passage.tool
        situation = Situation(
            terms.scope.plan_mode,
            call.cancellation,
            passage.directory,
            partial(input_of, call),
            f"{tool.origin.name}:{tool.identity}" if tool and tool.origin.kind == "plugin" else None,
            passage.is_bridged,
            mask=call.mask,
        )
        findings = terms.policy.review(asked, situation)
        if (worst := gravest(findings)).decision == "block":
            passage.facts["decision"] = "deny"
            advice = f" No approval can allow it. {NO_WAY_AROUND}" if worst.rule else ""
            raise CallFailedError("blocked", f"The call is blocked. {worst.reason}{advice}", started=False)
        return findings

    def _check_again(
        self,
        passage: CallState,
        tool: Tool[ToolContext],
        asked: AcceptedCall,
        approved: list[Finding],
        now: SessionConfig,
    ) -> Tool[ToolContext]:
        """A person takes long enough for the tool, scope, rules, backend or directory to change."""
        then, cwd = passage.terms, passage.cwd
        has_same_rules = now.policy is then.policy and now.scope.plan_mode == then.scope.plan_mode
        if not (
            (same := self._same(passage, tool, now))
            and (passage.call.nested or now.settings.fingerprint == then.settings.fingerprint)
            and (has_same_rules or set(self._review(passage, asked, now)) <= set(approved))
            and (not cwd or passage.directory() == cwd)
        ):
            raise changed(started=False)
        return same

    def _beyond_the_proposal(
        self, passage: CallState, tool: Tool[ToolContext], findings: list[Finding]
    ) -> list[Finding]:
        """Applying it approves what was proposed. Whatever has been found since is asked about."""
        binding = Binding.model_validate_json(self._claimed.binding or "{}")
        if tool.identity != binding.identity:
            raise changed(started=False)
        if binding.cwd and passage.directory() != binding.cwd:
            message = f"It was proposed in {shorten(binding.cwd, 500)}. Go back there, and apply it again."
            raise CallFailedError("tool_unavailable", message, started=False)
        return [it for it in findings if it.decision == "ask" and it.rule not in binding.rules]

    def _is_applying(self, call: ToolContext) -> bool:
        return self._claimed.proposal is not None and not call.nested

    def _conclude(self, passage: CallState, result: Result) -> Result:
        facts = passage.facts
        if result.status == "denied":  # the guest may have refused a path
            facts["decision"] = "deny"
        if not passage.call.nested:
            self._journal.ending = facts
            receipts = sorted(self._receipts, key=lambda it: int(it.id.rpartition(".")[2]))
            return self._proposals.attach(
                result.model_copy(update={"calls": receipts}) if receipts else result, passage.call
            )
        facts |= {"status": result.status, "duration": round(time.monotonic() - passage.began, 6)}
        self._receipts.append(Receipt.model_validate(facts))
        self._journal.note({**facts, "code": result.error.code if result.error else ""}, at_once=False)
        return result


def _examine(passage: CallState, tool: Tool[ToolContext] | None) -> Examined:
    """Also notes the call's summary, and lets go of the arguments as they came."""
    text = passage.arguments() if callable(passage.arguments) else passage.arguments
    payloads = () if tool is None else ("arguments",) if tool.name == "tool_call" else tool.payloads
    expected = Expected(tool.schema if tool else None, payloads, passage.name in RESERVED, passage.call.mask)
    found = examine(text, expected, passage.call.cancellation)
    passage.facts["summary"], passage.arguments = found.summary, ""
    return found


def _is_exact(passage: CallState) -> bool:
    """A program gets what comes from its own environment unmasked, because it may write that back."""
    return passage.call.nested and passage.ran is not None and passage.ran.call.tool in _IN_THE_ENVIRONMENT


def unexpected(call_id: str, error: Exception) -> CallFailedError:
    logger.error("Call %s failed unexpectedly", call_id, exc_info=error)
    # Its text stays in the log, since it may hold something of the worker's.
    return CallFailedError("tool_failed", f"The worker failed with {type(error).__name__}. Its log has more.")
