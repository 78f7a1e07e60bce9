"""Runs a client's gateway tools when a worker asks for one."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from hermes_tasks.client.large_writes import turn_to_write
from hermes_tasks.client.notifications import NotificationListener
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import BrokerUnavailableError, ConfigError, HermesTasksError
from hermes_tasks.model.functions import Context, FunctionTool, failed
from hermes_tasks.model.listing import sanitised
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.model.toolsets import RESERVED
from hermes_tasks.store import gateway_tools
from hermes_tasks.store.connection import Store, retry_while_unavailable

GatewayTools = dict[str, FunctionTool]


def gateway_tools_of(functions: Iterable[Callable[..., Any]]) -> GatewayTools:
    tools: GatewayTools = {}
    names = set()
    given = (it if isinstance(it, FunctionTool) else FunctionTool(it) for it in functions)
    for tool in filter(lambda it: it.options.available(), given):
        name = tool.listing.name
        if not name or name == "<lambda>":
            raise ConfigError(
                "A gateway tool needs a name. Give it one with `hermes_tasks.plugin.tool(name=...)`."
            )
        if name in RESERVED or sanitised(name) in names:
            raise ConfigError(f"A gateway tool cannot be named {name!r}, since another tool is.")
        names.add(sanitised(name))
        tools[name] = tool
    return tools


class GatewayToolExecutor:
    """Each tool runs in a thread of its own, so that it may take long and make calls itself."""

    def __init__(self, store: Store, bells: NotificationListener, tools: dict[str, GatewayTools]) -> None:
        """`tools` are by session key, and may change."""
        self._store = store
        self._bells = bells
        self._tools = tools
        self._in_hand: set[str] = set()
        self._taken: dict[str, CancelScope] = {}
        is_listening = threading.Event()
        threading.Thread(
            target=self._listen, args=(is_listening,), name="hermes-tasks-tools", daemon=True
        ).start()
        is_listening.wait()

    def _listen(self, is_listening: threading.Event) -> None:
        with self._bells.listening(gateway_tools.TOPIC) as bell:
            is_listening.set()
            beat_at = 0.0
            while not self._bells.is_closed:
                errand_id = bell.wait(TIMINGS.gateway_heartbeat_interval)
                if errand_id in self._taken or time.monotonic() >= beat_at:  # it may have been withdrawn
                    beat_at = time.monotonic() + TIMINGS.gateway_heartbeat_interval
                    self._beat()
                if errand_id and errand_id not in self._in_hand:
                    self._in_hand.add(errand_id)
                    threading.Thread(target=self._run, args=(errand_id,), daemon=True).start()
        for cancel_scope in list(self._taken.values()):
            cancel_scope.cancel("shutdown")

    def _beat(self) -> None:
        if taken := dict(self._taken):
            with suppress(HermesTasksError):
                for errand_id in gateway_tools.renew_calls(self._store, taken):
                    taken[errand_id].cancel("requested")

    def _run(self, errand_id: str) -> None:
        try:
            with suppress(HermesTasksError):  # its worker then finds nobody at it
                if errand := gateway_tools.claim_call(self._store, errand_id, self._bells.channel):
                    self._taken[errand_id] = CancelScope()
                    self._report(errand_id, self._outcome(errand_id, errand))
        finally:
            self._taken.pop(errand_id, None)
            self._in_hand.discard(errand_id)

    def _outcome(self, errand_id: str, errand: gateway_tools.GatewayCall) -> str:
        if (tool := self._tools.get(errand.session, {}).get(errand.tool)) is None:
            return failed(CallFailedError("tool_unavailable", "The gateway no longer has this tool."))
        context = Context(errand.profile, errand.caller, errand_id, self._taken[errand_id])
        return tool.run(json.loads(errand.arguments), context)

    def _report(self, errand_id: str, outcome: str) -> None:
        finish = partial(gateway_tools.finish_call, self._store, errand_id, self._bells.channel, outcome)
        with suppress(BrokerUnavailableError), turn_to_write(outcome):
            retry_while_unavailable(finish, lambda: not self._bells.is_closed)
