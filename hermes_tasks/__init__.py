"""Runs an AI agent's tool calls and code-mode programs on a fleet of Celery workers."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hermes_tasks.client.aio import AsyncCall, AsyncClient, AsyncSession
    from hermes_tasks.client.call import Call
    from hermes_tasks.client.client import Client
    from hermes_tasks.client.exact_commands import ExecError
    from hermes_tasks.client.session import Session
    from hermes_tasks.client.snapshots import SnapshotError, UnknownSnapshotError
    from hermes_tasks.client.transfers import TransferError
    from hermes_tasks.model.approvals import ApprovalRequest
    from hermes_tasks.model.errors import (
        BrokerUnavailableError,
        ConfigError,
        HermesTasksError,
        IdempotencyError,
        ScopeError,
        UnknownCallError,
        UnknownProfileError,
        UnknownSessionError,
    )
    from hermes_tasks.model.events import Event
    from hermes_tasks.model.result import Proposal, Result
    from hermes_tasks.model.sessions import SessionInfo
    from hermes_tasks.model.snapshots import Snapshot

__all__ = [
    "ApprovalRequest",
    "AsyncCall",
    "AsyncClient",
    "AsyncSession",
    "BrokerUnavailableError",
    "Call",
    "Client",
    "ConfigError",
    "Event",
    "ExecError",
    "HermesTasksError",
    "IdempotencyError",
    "Proposal",
    "Result",
    "ScopeError",
    "Session",
    "SessionInfo",
    "Snapshot",
    "SnapshotError",
    "TransferError",
    "UnknownCallError",
    "UnknownProfileError",
    "UnknownSessionError",
    "UnknownSnapshotError",
]

_MODULES = {
    **dict.fromkeys(("AsyncCall", "AsyncClient", "AsyncSession"), "client.aio"),
    "ApprovalRequest": "model.approvals",
    "Call": "client.call",
    "Client": "client.client",
    "Event": "model.events",
    "ExecError": "client.exact_commands",
    "Proposal": "model.result",
    "Result": "model.result",
    "Session": "client.session",
    "SessionInfo": "model.sessions",
    "Snapshot": "model.snapshots",
    **dict.fromkeys(("SnapshotError", "UnknownSnapshotError"), "client.snapshots"),
    "TransferError": "client.transfers",
}
"""The module that defines each public name. The remaining names are in `model.errors`."""

if not TYPE_CHECKING:
    # The public names are imported on first use, so that `--help` and the embedded supervisor start quickly.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'model.errors')}"), name)
