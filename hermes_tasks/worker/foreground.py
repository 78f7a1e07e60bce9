"""Runs a worker as a standalone service, with its startup log lines and its optional HTTP monitor."""

import logging
import threading
from typing import Any

from hermes_tasks.config.worker_config import WorkerConfig
from hermes_tasks.monitoring.doctor.exposure import PASSWORD_FIX, needs_no_password
from hermes_tasks.monitoring.worker_view import Health
from hermes_tasks.worker.service import Worker

logger = logging.getLogger(__name__)


def run_worker(worker: Worker, monitor_address: str | None) -> int:
    """Run the worker until it is told to stop, and return the process's exit code."""
    address = worker.store.address
    if needs_no_password(address):
        logger.warning(
            "THE BROKER AT %s NEEDS NO PASSWORD. Any session that can connect to it can read every call and "
            "run commands in every other session. %s",
            address,
            PASSWORD_FIX,
        )
    profiles = ", ".join(worker.config_watcher.current().worker_config.served)
    ready = threading.Event()
    if monitor_address:
        from hermes_tasks.monitoring.http_server import start_monitor  # it loads prometheus_client

        worker.observer = start_monitor(monitor_address, _LiveWorkerView(worker, ready))

    def on_ready() -> None:
        ready.set()
        logger.info("Worker %s is ready at %s, serving %s.", worker.identity.name, address, profiles)

    return worker.run(on_ready)


class _LiveWorkerView:
    """Implements `WorkerView` for a running worker."""

    def __init__(self, worker: Worker, ready: threading.Event) -> None:
        self.address = worker.store.address
        self.queue = worker.identity.queue
        self.get_store_status = worker.get_store_status
        self._worker = worker
        self._ready = ready

    def get_health(self) -> Health:
        lease = self._worker.lease
        if lease and lease.is_stuck:
            return "stuck"
        if not (lease and self._ready.is_set()):
            return "starting"
        if lease.is_ending:
            return "stopping"
        if lease.withdrawal:
            return lease.withdrawal
        return "no broker" if lease.has_lapsed else "ok"

    def get_config(self) -> WorkerConfig:
        return self._worker.config_watcher.current().worker_config

    def count_running_calls(self) -> int:
        return len(self._worker.active_calls.claimed)

    def list_environments(self) -> list[tuple[str, str]]:
        environments = list(self._worker.environments.lifecycle.held.values())
        return [(it.record.profile, it.record.backend) for it in environments]

    def list_tool_sources(self) -> list[dict[str, Any]]:
        return self._worker.services.source_manager.status()
