"""The main program of a worker in an embedded stack.

It reads its settings as JSON from standard input, and prints one line when it is ready or has failed.
"""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN, Backend, BackendError
from hermes_tasks.config.worker_config import PERSONAL_POOL
from hermes_tasks.embedded.stack import report_status, reporting_errors
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store import workers
from hermes_tasks.worker.beat import start_beat
from hermes_tasks.worker.service import Worker

RESULT_TIMEOUT = 5
SAVE_TIMEOUT = 30
"""It leaves time to destroy the environments before the supervisor kills the worker."""


def main() -> None:
    settings = json.load(sys.stdin)
    name = settings["name"]
    logging.basicConfig(level=logging.ERROR, format=f"hermes-tasks {name or 'worker'}: %(message)s")
    if name:  # a worker without a name runs inside a gateway, where it logs only errors
        logging.getLogger("hermes_tasks").setLevel(logging.WARNING)
    with reporting_errors():
        address = BrokerAddress(settings["url"], settings["namespace"])
        pool = PERSONAL_POOL if settings["is_personal"] else None
        worker = Worker(
            address,
            settings["config"],
            pool,
            settings["state_dir"],
            name,
            store_location=settings["store"],
            embedded=True,
        )
        start_beat(worker.store)
        on_signal = partial(_clean_up_and_exit, worker, settings["is_temporary"])
        sys.exit(worker.run(partial(report_status, worker=worker.identity.name), on_signal))


def _clean_up_and_exit(worker: Worker, is_temporary: bool) -> None:
    """Destroy every environment that this worker created, and exit.

    The supervisor can kill only processes on this machine, and no later sweep will remove containers or
    remote environments.
    """
    worker.active_calls.halt()
    # A broker on a TCP port may have other clients, which must get their results.
    deadline = time.monotonic() + (0 if worker.store.address.socket_path else RESULT_TIMEOUT)
    while worker.active_calls.claimed and time.monotonic() < deadline:
        time.sleep(0.01)
    worker.environments.warm_pool.close()
    if worker.worker_store.is_shared or not is_temporary:
        deadline = time.monotonic() + SAVE_TIMEOUT
        worker.environments.saver.save_all(lambda: time.monotonic() > deadline)
    created = dict(worker.environments.provisioner.created)
    worker.environments.lifecycle.detach_all()
    with ThreadPoolExecutor(16) as threads:
        for environment, backend in created.items():
            threads.submit(backend.destroy, environment)
    if is_temporary:
        for backend in worker.environments.provisioner.used_places.values():
            _remove_workspaces(backend)
    if not worker.store.address.socket_path:
        records = worker.environments.records
        with suppress(HermesTasksError):
            for environment in created:  # otherwise the next run would report them as lost
                records.retire(environment, "stopped")
                records.remove(environment)
            # Otherwise the next run, which may have fewer workers, would wait for this one.
            workers.leave(worker.store, records.lease())
    os._exit(0)


def _remove_workspaces(backend: Backend) -> None:
    with suppress(BackendError):
        for workspace in filter(ID_PATTERN.fullmatch, backend.workspaces()):
            backend.remove_workspace(workspace)
