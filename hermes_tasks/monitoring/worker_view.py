"""The interface through which the metrics and the health checks read a worker's state."""

from typing import Any, Literal, Protocol

from hermes_tasks.config.worker_config import WorkerConfig
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.store.workers import StoreStatus

Health = Literal["ok", "starting", "stopping", "draining", "drained", "no broker", "stuck"]


class WorkerView(Protocol):
    """A read-only view of a worker. Its methods are called from the HTTP server's threads."""

    address: BrokerAddress
    queue: str
    """The name of the worker's own Celery queue."""

    def get_health(self) -> Health: ...

    def get_config(self) -> WorkerConfig: ...

    def get_store_status(self) -> StoreStatus: ...

    def count_running_calls(self) -> int: ...

    def list_environments(self) -> list[tuple[str, str]]:
        """Return the profile and the backend of each environment that the worker holds."""

    def list_tool_sources(self) -> list[dict[str, Any]]:
        """Return the `profile`, `toolset`, `state` and number of `tools` of each MCP server and plugin."""
