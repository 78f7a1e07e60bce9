"""Replaces Hermes' own terminal, file and code tools with handlers that call the fleet."""

import atexit
import hashlib
import json
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

from tools.registry import registry

from hermes_tasks.gateways.hermes import ROUTED_TOOLS, background, error_result, private_api
from hermes_tasks.gateways.hermes.agent_registry import AgentRegistry
from hermes_tasks.gateways.hermes.agents import FLEET_TOOLS
from hermes_tasks.gateways.hermes.approvals import find_deny_rule
from hermes_tasks.gateways.hermes.relay import AgentTools
from hermes_tasks.gateways.hermes.waiting import wait_for_result
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import is_output_dropped

_HERMES_TOOL_MODULES = ("terminal_tool", "process_registry", "file_tools", "code_execution_tool")
_WORKER_NOTE = (
    "\n\nThis runs on a worker. The host, home and working directory in the system prompt are not the "
    "worker's, so use relative paths."
)
_PROGRAM_NOTE = (
    "\n\nThe script runs on a worker, in the terminal's directory. If you have MCP or plugin tools, it can "
    "use them through tool_search(query), tool_describe(name) and tool_call(name, arguments)."
)
_call_metadata: ContextVar[dict[str, Any]] = ContextVar("hermes_tasks_call_metadata")
"""The current call's ids, which Hermes passes to middleware but not to a tool's handler."""


class Router:
    """Registers the plugin's handlers and hooks with Hermes, and runs each routed call on the fleet."""

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self._agents = AgentRegistry(lambda: str(ctx.profile_name))
        self._handlers = {tool: partial(self._handle, tool) for tool in ROUTED_TOOLS}

    def install(self) -> None:
        # Import Hermes' tool modules first. Imported later, they would register their own handlers again.
        for module in _HERMES_TOOL_MODULES:
            import_module(f"tools.{module}")
        for tool, handler in self._handlers.items():
            original = registry.get_entry(tool)
            description = original.schema["description"].removesuffix(_WORKER_NOTE) + _WORKER_NOTE
            schema = {**original.schema, "description": description}
            self._ctx.register_tool(
                tool, original.toolset, schema, handler, emoji=original.emoji, override=True
            )
        self._ctx.register_middleware("llm_request", _describe_programs)
        self._ctx.register_hook("subagent_start", self._agents.on_subagent_start)
        self._ctx.register_hook("subagent_stop", self._agents.on_subagent_stop)
        self._ctx.register_hook("on_session_finalize", self._agents.end)
        atexit.register(self._agents.end_all)
        # A one-shot run triggers neither the hook nor `atexit`. It only cleans up Hermes' environments.
        private_api.on_environment_cleanup(f"hermes-tasks-{id(self)}", self._agents.end_all)

    def route(
        self, tool: str, arguments: Any, dispatch: Callable[[Any], Any], metadata: dict[str, Any]
    ) -> Any:
        """Let Hermes dispatch a call, unless something else has replaced our handler for the tool."""
        if registry.get_entry(tool).handler is not self._handlers[tool]:
            return error_result(
                tool, f"Nothing ran. Something has taken '{tool}' from the plugin hermes-tasks."
            )
        token = _call_metadata.set(metadata)
        try:
            return dispatch(arguments)
        finally:
            _call_metadata.reset(token)

    def _handle(self, tool: str, arguments: dict[str, Any], **caller: Any) -> str:
        """Run one call on the fleet and return its text. This is the handler that Hermes calls."""
        if rule := find_deny_rule(tool, arguments):
            message = f"Nothing ran. The user forbids '{rule}' in approvals.deny, so do not try another way."
            return error_result(tool, message, "blocked")
        try:
            return self._run(tool, arguments, caller)
        except HermesTasksError as error:
            return error_result(tool, f"hermes-tasks: {error}")

    def _run(self, tool: str, arguments: dict[str, Any], caller: dict[str, Any]) -> str:
        identity = {name: caller.get(name) or "" for name in ("session_id", "task_id")}
        agent = self._agents.agent(identity["session_id"] or identity["task_id"] or "default")
        if tool == "execute_code":
            enabled = caller.get("enabled_tools") or FLEET_TOOLS
            session = agent.session_for_program(
                FLEET_TOOLS.intersection([tool, *enabled]), AgentTools(enabled, identity)
            )
        else:
            session = agent.session([tool])
        is_background = tool == "terminal" and arguments.get("background") is True
        # Always ask for the exit event, which the process's mirror in Hermes needs.
        sent = {**arguments, "notify_on_complete": True} if is_background else arguments
        call = session.submit(tool, sent, idempotency_key=_idempotency_key(tool, arguments))
        result = wait_for_result(agent.conversation.client, call)
        if is_background and result.status == "ok" and not is_output_dropped(result):
            result = background.register_process(session, arguments, result, identity)
        elif tool == "process":
            background.mark_exit_seen(arguments, result)
        return result.text


def _idempotency_key(tool: str, arguments: dict[str, Any]) -> str | None:
    """Return a key that identifies this call, or None if Hermes gave the call no id.

    Some providers reuse the same call ids in every reply, so a key of the id alone would replay old results.
    """
    metadata = _call_metadata.get({})
    if not metadata.get("tool_call_id"):
        return None
    parts = [metadata.get("api_request_id"), metadata["tool_call_id"], tool, arguments]
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def _describe_programs(request: dict[str, Any], **_: Any) -> dict[str, Any] | None:
    """Add our note to the description of `execute_code` in a request to the model.

    Hermes generates that description itself, and ignores the one that the plugin has registered.
    """
    for definition in request.get("tools") or []:
        if (function := definition.get("function", definition)).get("name") == "execute_code":
            function["description"] = function["description"].removesuffix(_PROGRAM_NOTE) + _PROGRAM_NOTE
            return {"request": request}
    return None
