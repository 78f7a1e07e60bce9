"""Runs gateway tools, which are functions in the gateway's process that a worker can call."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from hermes_tasks.client.large_writes import large_write_slot
from hermes_tasks.client.notifications import NotificationListener
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import BrokerUnavailableError, ConfigError, HermesTasksError
from hermes_tasks.model.listing import sanitize_name
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.plugin.function_tool import Context, FunctionTool, encode_failure
from hermes_tasks.store import gateway_tools
from hermes_tasks.store.connection import Store, retry_while_unavailable
from hermes_tasks.toolsets.names import RESERVED_TOOL_NAMES

GatewayTools = dict[str, FunctionTool]


def build_gateway_tools(functions: Iterable[Callable[..., Any]]) -> GatewayTools:
    """Wrap the functions that are available as tools. Raise `ConfigError` if a name is missing or taken."""
    tools: GatewayTools = {}
    names = set()
    given = (it if isinstance(it, FunctionTool) else FunctionTool(it) for it in functions)
    for tool in filter(lambda it: it.options.available(), given):
        name = tool.listing.name
        if not name or name == "<lambda>":
            raise ConfigError(
                "A gateway tool needs a name. Give it one with `hermes_tasks.plugin.tool(name=...)`."
            )
        if name in RESERVED_TOOL_NAMES or sanitize_name(name) in names:
            raise ConfigError(f"A gateway tool cannot be named {name!r}, since another tool is.")
        names.add(sanitize_name(name))
        tools[name] = tool
    return tools


class GatewayToolExecutor:
    """Listens for gateway calls in a background thread, claims each one and stores its outcome.

    Each tool runs in a thread of its own, so it may take a long time and may make calls itself.
    """

    def __init__(self, store: Store, listener: NotificationListener, tools: dict[str, GatewayTools]) -> None:
        """Start the thread. `tools` is keyed by session key, and the client keeps updating it."""
        self._store = store
        self._listener = listener
        self._tools = tools
        self._handling: set[str] = set()
        """The gateway calls that have a thread, including those that it has not claimed yet."""
        self._running: dict[str, CancelScope] = {}
        """The gateway calls that this client has claimed."""
        is_listening = threading.Event()
        threading.Thread(
            target=self._listen, args=(is_listening,), name="hermes-tasks-tools", daemon=True
        ).start()
        is_listening.wait()

    def _listen(self, is_listening: threading.Event) -> None:
        with self._listener.subscribe(gateway_tools.TOPIC) as waiter:
            is_listening.set()
            next_heartbeat = 0.0
            while not self._listener.is_closed:
                call_id = waiter.wait(TIMINGS.gateway_heartbeat_interval)
                # A second notification about a running call may mean that the worker has cancelled it.
                if call_id in self._running or time.monotonic() >= next_heartbeat:
                    next_heartbeat = time.monotonic() + TIMINGS.gateway_heartbeat_interval
                    self._send_heartbeat()
                if call_id and call_id not in self._handling:
                    self._handling.add(call_id)
                    threading.Thread(target=self._run, args=(call_id,), daemon=True).start()
        for cancel_scope in list(self._running.values()):
            cancel_scope.cancel("shutdown")

    def _send_heartbeat(self) -> None:
        """Show that the running calls are still alive, and cancel those that no worker waits for any more."""
        if running := dict(self._running):
            with suppress(HermesTasksError):
                for call_id in gateway_tools.renew_calls(self._store, running):
                    running[call_id].cancel("requested")

    def _run(self, call_id: str) -> None:
        try:
            with suppress(HermesTasksError):  # the worker notices that the heartbeats are missing
                if call := gateway_tools.claim_call(self._store, call_id, self._listener.channel):
                    self._running[call_id] = CancelScope()
                    self._store_outcome(call_id, self._call_tool(call_id, call))
        finally:
            self._running.pop(call_id, None)
            self._handling.discard(call_id)

    def _call_tool(self, call_id: str, call: gateway_tools.GatewayCall) -> str:
        if (tool := self._tools.get(call.session, {}).get(call.tool)) is None:
            return encode_failure(CallFailedError("tool_unavailable", "The gateway no longer has this tool."))
        context = Context(call.profile, call.caller, call_id, self._running[call_id])
        return tool.run(json.loads(call.arguments), context)

    def _store_outcome(self, call_id: str, outcome: str) -> None:
        finish = partial(gateway_tools.finish_call, self._store, call_id, self._listener.channel, outcome)
        with suppress(BrokerUnavailableError), large_write_slot(outcome):
            retry_while_unavailable(finish, lambda: not self._listener.is_closed)
