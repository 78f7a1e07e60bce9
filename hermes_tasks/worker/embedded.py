"""The embedded worker's main program. It reads its settings from standard input and answers in one line."""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN, Backend, BackendError
from hermes_tasks.config.snapshot import PERSONAL_POOL
from hermes_tasks.embedded.stack import report_status, reporting_errors
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store import workers
from hermes_tasks.worker.beat import start_beat
from hermes_tasks.worker.service import Worker

RESULT_PATIENCE = 5


def main() -> None:
    settings = json.load(sys.stdin)
    name = settings["name"]
    logging.basicConfig(level=logging.ERROR, format=f"hermes-tasks {name or 'worker'}: %(message)s")
    logging.getLogger("hermes_tasks" if name else "hermes_tasks.worker.config_watcher").setLevel(
        logging.WARNING
    )
    with reporting_errors():
        address = BrokerAddress(settings["url"], settings["namespace"])
        pool = PERSONAL_POOL if settings["is_personal"] else None
        worker = Worker(address, settings["config"], pool, settings["state_dir"], name, embedded=True)
        start_beat(worker.store)
        on_signal = partial(_leave_nothing, worker, settings["is_temporary"])
        sys.exit(worker.run(partial(report_status, worker=worker.identity.name), on_signal))


def _leave_nothing(worker: Worker, is_temporary: bool) -> None:
    """The supervisor can kill only what is on this machine, and no sweep will ever come for the rest."""
    worker.active_calls.halt()
    # On a port, the broker has other clients, which are owed their results.
    give_up_at = time.monotonic() + (0 if worker.store.address.socket_path else RESULT_PATIENCE)
    while worker.active_calls.claimed and time.monotonic() < give_up_at:
        time.sleep(0.01)
    worker.environments.warm_pool.close()
    made = dict(worker.environments.provisioner.created)
    worker.environments.lifecycle.detach_all()
    with ThreadPoolExecutor(16) as threads:
        for environment, backend in made.items():
            threads.submit(backend.destroy, environment)
    for backend in worker.environments.provisioner.used_places.values() if is_temporary else ():
        _remove_workspaces(backend)
    if not worker.store.address.socket_path:
        records = worker.environments.records
        with suppress(HermesTasksError):
            for environment in made:  # or the next run would take them for lost
                records.retire(environment, "stopped")
                records.remove(environment)
            # Or the next run, which may have fewer workers, would wait for this one.
            workers.leave(worker.store, records.lease())
    os._exit(0)


def _remove_workspaces(backend: Backend) -> None:
    with suppress(BackendError):
        for workspace in filter(ID_PATTERN.fullmatch, backend.workspaces()):
            backend.remove_workspace(workspace)
