"""The functions that a gateway has given to its sessions, and the threads that call them."""

import threading

from hermes_tasks.client.approvals import ApprovalDispatcher, OnApproval
from hermes_tasks.client.connection import BrokerConnection
from hermes_tasks.client.gateway_tools import GatewayToolExecutor, GatewayTools
from hermes_tasks.client.notifications import NotificationListener


class CallbackRegistry:
    """Holds each session's `on_approval` callback and gateway tools, by session key."""

    def __init__(self, connection: BrokerConnection) -> None:
        self.on_approval: dict[str, OnApproval] = {}
        self.gateway_tools: dict[str, GatewayTools] = {}
        self._connection = connection
        self._lock = threading.Lock()
        # The listener that each dispatcher was started with. After a fork the connection has a new one.
        self._approval_listener: NotificationListener | None = None
        self._tool_listener: NotificationListener | None = None

    def start_dispatchers(self) -> None:
        """Start the threads that the registered functions need, unless this process already has them."""
        if self.on_approval:
            store, listener = self._connection.store, self._connection.listener
            with self._lock:
                if self._approval_listener is not listener:
                    self._approval_listener = listener
                    ApprovalDispatcher(store, listener, self.on_approval)
        if self.gateway_tools:
            store, listener = self._connection.store, self._connection.listener
            with self._lock:
                if self._tool_listener is not listener:
                    self._tool_listener = listener
                    GatewayToolExecutor(store, listener, self.gateway_tools)

    def remove(self, session_key: str) -> None:
        self.on_approval.pop(session_key, None)
        self.gateway_tools.pop(session_key, None)
