"""A worker process: its parts put together, run until a signal, and taken down."""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from celery.app.trace import setup_worker_optimizations
from celery.worker import state as celery_state
from kombu import Queue

from hermes_tasks.backends.registry import available_backends
from hermes_tasks.broker.app import make_app
from hermes_tasks.catalog.tool import Catalog
from hermes_tasks.codemode.python import EXECUTE_CODE
from hermes_tasks.config.profiles import Config, Pool
from hermes_tasks.config.state import StateFolder
from hermes_tasks.environments.manager import Environments
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.store import workers
from hermes_tasks.store.connection import Store
from hermes_tasks.store.workers import Registration, Served
from hermes_tasks.tools.builtin import BUILTIN_TOOLS
from hermes_tasks.worker import pool as threads
from hermes_tasks.worker.gate import Gate
from hermes_tasks.worker.lease import Lease
from hermes_tasks.worker.revokes import Revokes
from hermes_tasks.worker.runner import Runner
from hermes_tasks.worker.running import RunningCalls
from hermes_tasks.worker.seat import Seat
from hermes_tasks.worker.tasks import register_tasks

SPARE_THREADS = 192
"""Beyond `concurrency`, for the sessions that a full worker owns already."""
logger = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        address: BrokerAddress,
        config: Config,
        pool: Pool,
        state: StateFolder,
        name: str | None = None,
        *,
        embedded: bool = False,
    ) -> None:
        self._config = config
        self._served = pool.select(config)
        self._store = Store(address)
        self._store.ping()
        seat = Seat.take(state, address.namespace, name)
        self._environments = Environments(
            self._store, available_backends(state, address), linger=not embedded
        )
        self._catalog = Catalog([*BUILTIN_TOOLS, EXECUTE_CODE])
        self._offers = {name: self._catalog.offer(profile) for name, profile in config.profiles.items()}
        self._running = RunningCalls()
        self.registration = Registration(
            name=seat.name,
            seat=seat.id,
            # New at each start, so that nothing meant for an earlier process is waiting in it.
            queue=f"{address.namespace}.worker.{seat.name}.{secrets.token_hex(4)}",
            host=socket.gethostname(),
            pid=os.getpid(),
            concurrency=pool.concurrency,
            profiles={
                name: Served(backend=profile.terminal.backend, place=self._environments.place(profile))
                for name, profile in self._served.items()
            },
            offers={name: offer.model_dump_json() for name, offer in self._offers.items()},
        )

    def run(self, on_ready: Callable[[], object]) -> int:
        """Gives the process's exit code."""
        with ExitStack() as stack:
            stack.callback(self._environments.let_go)
            lease = Lease(self._store, self.registration, self._running, self._environments.let_go)
            stack.callback(lease.release)
            stack.callback(Revokes(self._store).close)
            gate = Gate(self._catalog)
            runner = Runner(
                self._store, self._config, self._offers, gate, self._environments, lease, self._running
            )
            controller = self._controller(runner, on_ready)
            for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
                if signal.getsignal(signum) != signal.SIG_IGN or signum != signal.SIGHUP:  # nohup
                    signal.signal(signum, partial(self._on_signal, controller))
            controller.start()
            return int(controller.exitcode or 0)

    def _controller(self, runner: Runner, on_ready: Callable[[], object]) -> Any:
        namespace, own = self._store.address.namespace, self.registration
        names = [own.queue, *(f"{namespace}.{name}.{it.backend}" for name, it in own.profiles.items())]
        threads.Intake.own_queue, threads.Intake.concurrency = own.queue, own.concurrency
        threads.Intake.interrupt_read = partial(workers.wake, self._store, own.queue)
        app = make_app(self._store.address)
        # The scripts push straight onto the lists, so no binding has to be stored.
        app.conf.task_queues = [Queue(name, routing_key=name, no_declare=True) for name in names]
        app.conf.broker_transport_options["queue_order_strategy"] = f"{threads.__name__}:Intake"
        register_tasks(app, runner.run)
        hostname = own.name if "@" in own.name else f"{namespace}@{own.name}"
        setup_worker_optimizations(app, hostname)
        announcements = [on_ready]  # Celery is ready anew after each outage
        return app.WorkController(
            hostname=hostname,
            pool_cls=threads.Pool,
            concurrency=own.concurrency + SPARE_THREADS,
            without_mingle=True,
            without_gossip=True,
            ready_callback=lambda _: announcements and announcements.pop()(),
        )

    def _on_signal(self, controller: Any, signum: int, _frame: object) -> None:
        at_once = signum == signal.SIGQUIT or celery_state.should_stop is not None
        celery_state.should_stop = 0
        # The interrupted thread may hold any lock that the rest needs.
        threading.Thread(target=self._stop, args=(controller, at_once), daemon=True).start()

    def _stop(self, controller: Any, at_once: bool) -> None:
        if at_once:
            logger.info("Cancelling the running calls.")
            self._running.halt()
        else:
            logger.info("Stopping once the running calls have ended. A second signal cancels them.")
        if controller.pool is not None:
            controller.pool.wake_loop()
