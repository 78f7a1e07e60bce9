"""Runs a client's gateway tools when a worker asks for one."""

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
    """Each tool runs in a thread of its own, so that it may take long and make calls itself."""

    def __init__(self, store: Store, listener: NotificationListener, tools: dict[str, GatewayTools]) -> None:
        """`tools` are by session key, and may change."""
        self._store = store
        self._listener = listener
        self._tools = tools
        self._in_hand: set[str] = set()
        self._taken: dict[str, CancelScope] = {}
        is_listening = threading.Event()
        threading.Thread(
            target=self._listen, args=(is_listening,), name="hermes-tasks-tools", daemon=True
        ).start()
        is_listening.wait()

    def _listen(self, is_listening: threading.Event) -> None:
        with self._listener.subscribe(gateway_tools.TOPIC) as waiter:
            is_listening.set()
            beat_at = 0.0
            while not self._listener.is_closed:
                call_id = waiter.wait(TIMINGS.gateway_heartbeat_interval)
                if call_id in self._taken or time.monotonic() >= beat_at:  # it may have been withdrawn
                    beat_at = time.monotonic() + TIMINGS.gateway_heartbeat_interval
                    self._beat()
                if call_id and call_id not in self._in_hand:
                    self._in_hand.add(call_id)
                    threading.Thread(target=self._run, args=(call_id,), daemon=True).start()
        for cancel_scope in list(self._taken.values()):
            cancel_scope.cancel("shutdown")

    def _beat(self) -> None:
        if taken := dict(self._taken):
            with suppress(HermesTasksError):
                for call_id in gateway_tools.renew_calls(self._store, taken):
                    taken[call_id].cancel("requested")

    def _run(self, call_id: str) -> None:
        try:
            with suppress(HermesTasksError):  # its worker then finds nobody at it
                if call := gateway_tools.claim_call(self._store, call_id, self._listener.channel):
                    self._taken[call_id] = CancelScope()
                    self._report(call_id, self._outcome(call_id, call))
        finally:
            self._taken.pop(call_id, None)
            self._in_hand.discard(call_id)

    def _outcome(self, call_id: str, call: gateway_tools.GatewayCall) -> str:
        if (tool := self._tools.get(call.session, {}).get(call.tool)) is None:
            return encode_failure(CallFailedError("tool_unavailable", "The gateway no longer has this tool."))
        context = Context(call.profile, call.caller, call_id, self._taken[call_id])
        return tool.run(json.loads(call.arguments), context)

    def _report(self, call_id: str, outcome: str) -> None:
        finish = partial(gateway_tools.finish_call, self._store, call_id, self._listener.channel, outcome)
        with suppress(BrokerUnavailableError), large_write_slot(outcome):
            retry_while_unavailable(finish, lambda: not self._listener.is_closed)
