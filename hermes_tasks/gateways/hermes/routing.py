"""Puts the fleet in the place of Hermes' own terminal, file and code tools."""

import atexit
import hashlib
import json
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from tools.registry import registry

from hermes_tasks.gateways.hermes import ROUTED, background, failure
from hermes_tasks.gateways.hermes.agents import TOOLS
from hermes_tasks.gateways.hermes.approvals import deny_rule_for
from hermes_tasks.gateways.hermes.directory import Directory
from hermes_tasks.gateways.hermes.relay import Reach
from hermes_tasks.gateways.hermes.waiting import result_of
from hermes_tasks.model.errors import HermesTasksError
from tools import terminal_tool

_HOMES = ("terminal_tool", "process_registry", "file_tools", "code_execution_tool")
_ELSEWHERE = (
    "\n\nThis runs on a worker. The host, home and working directory in the system prompt are not the "
    "worker's, so use relative paths."
)
_IN_PROGRAMS = (
    "\n\nThe script runs on a worker, in the terminal's directory. If you have MCP or plugin tools, it can "
    "use them through tool_search(query), tool_describe(name) and tool_call(name, arguments)."
)
_facts: ContextVar[dict[str, Any]] = ContextVar("hermes_tasks_facts")
"""What Hermes tells a middleware of a call, and not its handler."""


class Router:
    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self._directory = Directory(lambda: str(ctx.profile_name))
        self._handlers = {tool: partial(self._handle, tool) for tool in ROUTED}

    def install(self) -> None:
        for module in _HOMES:  # imported later, it would take its tools back
            import_module(f"tools.{module}")
        for tool, handler in self._handlers.items():
            own = registry.get_entry(tool)
            description = own.schema["description"].removesuffix(_ELSEWHERE) + _ELSEWHERE
            schema = {**own.schema, "description": description}
            self._ctx.register_tool(tool, own.toolset, schema, handler, emoji=own.emoji, override=True)
        self._ctx.register_middleware("llm_request", _describe_programs)
        self._ctx.register_hook("subagent_start", self._directory.note_child)
        self._ctx.register_hook("subagent_stop", self._directory.end_child)
        self._ctx.register_hook("on_session_finalize", self._directory.end)
        atexit.register(self._directory.end_all)
        # A one-shot run skips both of those ends, and only cleans up Hermes' environments.
        terminal_tool._active_environments[f"hermes-tasks-{id(self)}"] = SimpleNamespace(
            cleanup=self._directory.end_all
        )

    def pass_on(
        self, tool: str, arguments: Any, dispatch: Callable[[Any], Any], facts: dict[str, Any]
    ) -> Any:
        if registry.get_entry(tool).handler is not self._handlers[tool]:
            return failure(tool, f"Nothing ran. Something has taken '{tool}' from the plugin hermes-tasks.")
        token = _facts.set(facts)
        try:
            return dispatch(arguments)
        finally:
            _facts.reset(token)

    def _handle(self, tool: str, arguments: dict[str, Any], **caller: Any) -> str:
        if rule := deny_rule_for(tool, arguments):
            message = f"Nothing ran. The user forbids '{rule}' in approvals.deny, so do not try another way."
            return failure(tool, message, "blocked")
        try:
            return self._run(tool, arguments, caller)
        except HermesTasksError as error:
            return failure(tool, f"hermes-tasks: {error}")

    def _run(self, tool: str, arguments: dict[str, Any], caller: dict[str, Any]) -> str:
        identity = {name: caller.get(name) or "" for name in ("session_id", "task_id")}
        agent = self._directory.agent(identity["session_id"] or identity["task_id"] or "default")
        if tool == "execute_code":
            enabled = caller.get("enabled_tools") or TOOLS
            session = agent.session_for_program(
                TOOLS.intersection([tool, *enabled]), Reach(enabled, identity)
            )
        else:
            session = agent.session([tool])
        is_background = tool == "terminal" and arguments.get("background") is True
        sent = {**arguments, "notify_on_complete": True} if is_background else arguments
        call = session.submit(tool, sent, idempotency_key=_key_of(tool, arguments))
        result = result_of(agent.conversation.client, call)
        if is_background and result.status == "ok" and not result._is_dropped:
            result = background.adopt(session, arguments, result, identity)
        elif tool == "process":
            background.note_seen(arguments, result)
        return result.text


def _key_of(tool: str, arguments: dict[str, Any]) -> str | None:
    """Some providers give the calls of every reply the same ids, so the id alone would replay old results."""
    facts = _facts.get({})
    if not facts.get("tool_call_id"):
        return None
    parts = [facts.get("api_request_id"), facts["tool_call_id"], tool, arguments]
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def _describe_programs(request: dict[str, Any], **_: Any) -> dict[str, Any] | None:
    """Hermes writes the description of `execute_code` itself, whatever is registered."""
    for definition in request.get("tools") or []:
        if (function := definition.get("function", definition)).get("name") == "execute_code":
            function["description"] = function["description"].removesuffix(_IN_PROGRAMS) + _IN_PROGRAMS
            return {"request": request}
    return None
