"""Offers Hermes' own MCP and plugin tools as gateway tools, so that programs on the fleet can call them."""

import contextvars
import inspect
import json
import threading
from collections.abc import Callable, Collection
from typing import Any

from tools.interrupt import set_interrupt
from tools.registry import registry
from tools.tool_search import is_deferrable_tool_name

from hermes_tasks.client import internal
from hermes_tasks.gateways.hermes import private_api
from hermes_tasks.model.listing import sanitize_name
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.plugin import Context, tool
from hermes_tasks.toolsets.names import RESERVED_TOOL_NAMES
from tools import terminal_tool

Schema = dict[str, Any]


class AgentTools:
    """One agent's deferred tools, and the thread state that is needed to call them as that agent.

    Create it on the thread of the agent's `execute_code` call, whose context and approval prompt it captures.
    """

    def __init__(self, enabled_tools: Collection[str], identity: dict[str, Any]) -> None:
        self.schemas = {it["name"]: it for it in _list_deferred_tools(enabled_tools)}
        self._identity = identity
        self._variables = contextvars.copy_context()
        self._prompt = private_api.get_approval_callback()

    def call(self, name: str, arguments: dict[str, Any], context: Context) -> Any:
        """Call a tool through Hermes' dispatcher, so that Hermes' hooks apply.

        Each gateway call has a thread of its own, so this can set that thread's approval prompt and interrupt
        flag.
        """
        from model_tools import handle_function_call

        thread = threading.get_ident()
        terminal_tool.set_approval_callback(self._prompt)
        try:
            with internal.on_cancel(context, lambda: set_interrupt(True, thread)):
                result = self._variables.copy().run(
                    handle_function_call, name, arguments, tool_call_id=context.call_id, **self._identity
                )
        finally:
            set_interrupt(False)
        try:
            value = json.loads(result)
        except (TypeError, ValueError):
            return result
        if isinstance(value, dict) and list(value) == ["error"] and value["error"]:
            raise CallFailedError("tool_failed", str(value["error"]))
        return value


class ToolRelay:
    """Combines the tools of a conversation's agents into the root session's one list of gateway tools.

    That list can have tools that an agent must not use, so each call is checked against its own agent's
    tools.
    """

    def __init__(self) -> None:
        self._by_agent: dict[str, AgentTools] = {}

    def set_agent_tools(self, agent: str, agent_tools: AgentTools | None) -> None:
        if agent_tools is None:
            self._by_agent.pop(agent, None)
        else:
            self._by_agent[agent] = agent_tools

    def schemas(self) -> dict[str, Schema]:
        return {
            name: it for agent_tools in self._by_agent.values() for name, it in agent_tools.schemas.items()
        }

    def tools(self) -> list[Callable[..., Any]]:
        distinct = {sanitize_name(name): it for name, it in self.schemas().items()}
        return [self._make_tool(it) for name, it in distinct.items() if name not in RESERVED_TOOL_NAMES]

    def _make_tool(self, schema: Schema) -> Callable[..., Any]:
        name, parameters = schema["name"], schema.get("parameters") or {"type": "object"}

        @tool(name=name, description=schema.get("description"), parameters=parameters)
        def relayed(context: Context, /, **arguments: Any) -> Any:
            agent_tools = self._by_agent.get(context.session)
            if agent_tools is None or name not in agent_tools.schemas:
                raise CallFailedError("unknown_tool", f"This agent does not have the tool '{name}'.")
            return agent_tools.call(name, arguments, context)

        return relayed


def _list_deferred_tools(enabled_tools: Collection[str]) -> list[Schema]:
    from model_tools import get_tool_definitions

    # When Hermes defers its tools, the enabled tools include only `tool_call` in their place.
    if "tool_call" in enabled_tools and (toolsets := _find_agent_toolsets()):
        definitions = get_tool_definitions(**toolsets, quiet_mode=True, skip_tool_search_assembly=True)
    else:
        definitions = registry.get_definitions(
            set(filter(is_deferrable_tool_name, enabled_tools)), quiet=True
        )
    return [it["function"] for it in definitions if is_deferrable_tool_name(it["function"]["name"])]


def _find_agent_toolsets() -> dict[str, Any] | None:
    """Return the calling agent's toolsets, from the local variables of Hermes' dispatcher on the stack.

    Hermes passes them to no handler, hook or middleware.
    """
    from model_tools import handle_function_call

    frame, dispatcher = inspect.currentframe(), inspect.unwrap(handle_function_call).__code__
    while frame is not None and frame.f_code is not dispatcher:
        frame = frame.f_back
    if frame is None:
        return None
    return {name: frame.f_locals[name] for name in ("enabled_toolsets", "disabled_toolsets")}
